"""Every case, in the order of a step."""

from . import accept, attend, commit, faults, layer, models, plan, select, store, topk

CASES = {
    case.name: case
    for module in (plan, store, topk, select, attend, accept, commit, layer, faults, models)
    for case in module.GROUP.cases
}
