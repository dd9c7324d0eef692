"""Route Mixture-of-Experts tokens to experts across MPI ranks, and bring the results back."""

from moempi.ops._counting import assign_pos, number_count
from moempi.ops._memory import release_memory
from moempi.ops._permute import moe_permute
from moempi.ops._pruning import limit_by_capacity, prune_gate_by_capacity, random_routing
from moempi.ops._unpermute import moe_unpermute
