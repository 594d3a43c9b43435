"""`keyfold run`, and the processes that its program starts."""

import os
import subprocess
import sys

from calls import exhaustive

WORK = """
import os, sys
os.environ["OMP_NUM_THREADS"] = "1"
import torch_scatter, torch

def work():
    ones = torch.ones(1000, 2, dtype=torch.bfloat16)
    total = ones.new_zeros(1, 2).index_add(0, torch.zeros(1000, dtype=torch.int32), ones)[0, 0]
    exact = torch.zeros(1).index_add(0, torch.zeros(3, dtype=torch.int32), torch.tensor([1e30, 1, -1e30]))
    sys.stdout.write(f"{total} {exact.item()} {torch.get_num_threads()} {torch_scatter.__name__}\\n")
    sys.stdout.flush()
    return total.float()
"""
FAMILY = """
import multiprocessing, subprocess, sys
from work import os, work

if __name__ == "__main__":
    print(sys.argv[1:], flush=True)
    work()
    for method in ("spawn", "fork"):
        worker = multiprocessing.get_context(method).Process(target=work)
        worker.start()
        worker.join()
    own = {"PYTHONPATH": os.environ["PYTHONPATH"].partition(os.pathsep)[2], "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", "import keyfold.torch, work; work.work()"], env=own, check=True)
    sys.exit(3)
"""
RANK = """
from work import torch, work
torch.distributed.init_process_group("gloo")
total = work()
torch.distributed.all_reduce(total)
assert total == 2000
torch.distributed.destroy_process_group()
"""
COVERED = "1000.0 {} 1 keyfold.compat.torch_scatter"


def run(folder, files, *words, **variables):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    command = [sys.executable, "-m", "keyfold", "run", *words]
    environment = {**os.environ, **variables}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=900)


def test_exact_sums_in_a_script_and_its_children(tmp_path):
    done = run(tmp_path, {"work.py": WORK, "train.py": FAMILY}, "--exact", "train.py", "--help", "a b")
    assert done.stdout.splitlines() == ["['--help', 'a b']", *[COVERED.format(1.0)] * 4], done.stderr
    assert done.stderr.count("took 2 x index_add") == 4
    assert done.returncode == 3


def test_a_child_that_imports_pytorch_after_the_fork_reports(tmp_path):
    program = """
import multiprocessing
worker = multiprocessing.get_context("fork").Process(target=exec, args=["import work; work.work()", {}])
worker.start()
worker.join()
"""
    done = run(tmp_path, {"work.py": WORK, "late.py": program}, "late.py")
    assert done.stderr.count("took 2 x index_add") == 1, done.stderr


def test_children_are_covered_whatever_becomes_of_the_environment(tmp_path):
    program = """
import multiprocessing, os, shlex, sys
def look():
    print(sys.modules["sitecustomize"]._RUN.endswith("exact"), os.environ["PYTHONPATH"].endswith("elsewhere"))
if __name__ == "__main__":
    del os.environ["KEYFOLD_RUN"]
    os.environ["PYTHONPATH"] = "elsewhere"
    worker = multiprocessing.get_context("spawn").Process(target=look)
    worker.start()
    worker.join()
    command = [sys.executable, "-c", "import starts; starts.look()"]
    os.system(shlex.join(command))
    os.waitpid(os.posix_spawn(sys.executable, command, os.environ), 0)
    os.execvpe(sys.executable, command, {"PYTHONPATH": "elsewhere"})
"""
    done = run(tmp_path, {"starts.py": program}, "--exact", "starts.py")
    assert done.stdout == "True True\n" * 4, done.stderr


def test_two_ranks_of_torchrun(tmp_path):
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    words = ["-m", "torch.distributed.run", *loopback, "--nproc-per-node=2", "rank.py"]
    done = run(tmp_path, {"work.py": WORK, "rank.py": RANK}, *words, GLOO_SOCKET_IFNAME="lo")
    assert done.stdout.splitlines() == [COVERED.format(0.0)] * 2, done.stderr
    assert done.stderr.count("In process") == 2
    assert done.returncode == 0


def test_a_process_without_pytorch_is_left_alone(tmp_path):
    program = """
import subprocess, sys, sitecustomize
print(sitecustomize.WORD, {"keyfold", "torch", "numpy"} & set(sys.modules))
subprocess.run([sys.executable, "-Ic", "pass"])
subprocess.run([sys.executable, "-c", "pass", "-I"])
"""
    path = os.pathsep.join([str(tmp_path / "site"), *sys.path])
    files = {"site/sitecustomize.py": "WORD = 'theirs'", "plain.py": program}
    done = run(tmp_path, files, "plain.py", PYTHONPATH=path)
    assert done.stdout == "theirs set()\n"
    assert done.stderr == "keyfold run: a Python that is started with -E, -I or -S runs without keyfold\n"


@exhaustive
def test_pyg_as_the_first_import(tmp_path):
    program = """
from torch_geometric.nn import GCNConv
import torch
GCNConv(4, 4)(torch.ones(9, 4), torch.randint(9, (2, 5000)))
"""
    assert "took 1 x PyG's messages, fused" in run(tmp_path, {"layer.py": program}, "layer.py").stderr


@exhaustive
def test_compiled_code_is_exact_although_it_was_cached_without_keyfold(tmp_path):
    program = """
import torch
pool = torch.compile(lambda x, index: x.new_zeros(2).index_add(0, index, x))
print(pool(torch.tensor([1e30, 1, -1e30]), torch.zeros(3, dtype=torch.int64))[0].item())
"""
    (tmp_path / "pool.py").write_text(program)
    assert subprocess.check_output([sys.executable, tmp_path / "pool.py"], text=True) == "0.0\n"
    for _ in range(2):
        done = run(tmp_path, {}, "--exact", "pool.py")
        assert (done.stdout, "took 1 x compiled scatter" in done.stderr) == ("1.0\n", True), done.stderr
