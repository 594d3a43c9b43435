# mypy: allow-untyped-defs
"""A few entries in each lane: no sort, no workspace, and nothing touched but what is hit.

The first entry with a key gathers all that have it, and writes their output.
"""

import triton.language as tl

from keyfold.backends.triton.chip import Chip
from keyfold.backends.triton.combine import Rule, finish, merge, merge_last_axis, neutral, target_for
from keyfold.backends.triton.jit import kernel
from keyfold.backends.triton.job import Job
from keyfold.backends.triton.keys import (
    UNCHECKED,
    check_for,
    indices_for,
    read_key,
    read_states,
    record_keys,
    report,
    source_for,
)
from keyfold.backends.triton.recipe import Recipe
from keyfold.backends.triton.rows import (
    count_tiles,
    lanes_for,
    locate_tile,
    place_lane,
    record_start,
    tile_count,
    tile_for,
)
from keyfold.backends.triton.views import first_unit

MOST_ENTRIES = 64  # the work is quadratic in them; float32 keeps the accuracy promise up to twice as many


def record_direct(recipe: Recipe, chip: Chip, job: Job, rule: Rule) -> None:
    check = check_for(job)
    if job.in_place and job.waits:
        record_keys(recipe, chip, job, check)
        check = UNCHECKED
    record_start(recipe, job)
    visits = job.lanes * job.entries
    tile = tile_for(job, chip, rule, visits, min(chip.terms, 16))
    args = target_for(job, False), source_for(job), indices_for(job), lanes_for(job), job.entries, visits
    recipe.launch(fold_direct, tile_count(job, tile, visits), *args, check, rule, tile, warps=1, check=check)


@kernel
def fold_direct(
    target, source, indices, lanes, entries, visits, check, RULE: tl.constexpr, TILE: tl.constexpr
):
    unit = first_unit()
    while unit < count_tiles(visits, lanes, TILE):
        visit, copy, column = locate_tile(unit, lanes, TILE)
        lane, mine = visit // entries, visit % entries
        own_b, own_c = place_lane(lanes, lane, 0, 0)
        b, c = place_lane(lanes, lane, copy, column)
        wanted = column < lanes.width
        key, leads, bad = read_key(indices, source.gather, own_b, mine, own_c, visit < visits)
        report(check, bad)
        state, terms = neutral(leads & wanted, RULE), mine * 0
        done = entries * 0
        while done < entries:
            j = done + tl.arange(0, TILE.terms)[None, None, :]
            other, same, _ = read_key(indices, None, own_b, j, own_c, leads & (j < entries))
            same &= other == key
            leads &= tl.sum((same & (j < mine)).to(tl.int32), 2, keep_dims=True) == 0
            terms += tl.sum(same.to(tl.int32), 2, keep_dims=True)
            states = read_states(source, b, j, c, same & leads, wanted, RULE)
            state = merge(state, merge_last_axis(states, TILE.halvings, RULE), RULE)
            done += TILE.terms
        finish(target, b, key.to(tl.int64), c, state, terms, leads & wanted, RULE)
        unit += tl.num_programs(0)
