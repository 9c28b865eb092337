// A kernel that runs once for each pass takes a Pass: its index, and its Params or, if RELAYED, their address.
#pragma once
#include "params.cuh"

DEVICE const Params& params_of(const Params& given) { return given; }
DEVICE const Params& params_of(const Params* mailbox) { return *mailbox; }
