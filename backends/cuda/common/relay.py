"""The two ways in which a kernel that runs once for each pass gets its parameters. hopper/passes.py says why."""

from collections.abc import Mapping

from ....contract.schedule import PlanLimits
from ..jit.program import Program, Source, build_failures
from ..jit.structs import Struct
from ..jit.tokens import TOKENS

RELAYED_PASS = Struct("Pass", "const Params* params; i64 index;")


class PassKernel:
    def __init__(self, package: str, name: str, params: Struct, generated: Mapping[str, str]) -> None:
        self.params, own_pass = params, Struct("Pass", "Params params; i64 index;", params)
        self.pack_pass = own_pass.packer("params", "index")
        self.direct = Source(package, name, (TOKENS, params, own_pass), generated)
        self._relayed = Source(package, name, (TOKENS, params, RELAYED_PASS), generated)

    def relayed(self, program: Program) -> Program:
        """The variant that reads its parameters from a mailbox."""
        return self._relayed.variant(program.arch, **program.constants | {"RELAYED": True})

    def build_failures(self, plan: PlanLimits | None, *programs: Program) -> list[str]:
        return build_failures(
            *programs, *(self.relayed(each) for each in programs if plan and plan.schedule.passes > 1)
        )
