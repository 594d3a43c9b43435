"""Runs the code that Triton compiles for an H100 on the host, and checks every access that it makes.

| Module | Job |
|---|---|
| `program` | Lowers the text of PTX to the few kinds of step in `steps` |
| `executor` | Runs a launch: blocks in a random order, whose warps and lanes take random turns |
| `threads`, `arithmetic`, `memory` | What one step does, and the record of who touched each byte |
| `device`, `cuda` | Take the place of Triton's driver and of CUDA's, under keyfold's own launcher |
| `placement` | Tells the device's tensors from the host's, as PyTorch would |
| `plugin` | Installs both for pytest |
"""
