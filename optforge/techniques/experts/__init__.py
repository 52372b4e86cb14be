"""The experts of a mixture, as grouped matmuls. Read grouped.py first."""

from optforge.techniques.experts.grouped import group_experts
from optforge.techniques.experts.technique import EXPERTS, group_all_experts

__all__ = ["EXPERTS", "group_all_experts", "group_experts"]
