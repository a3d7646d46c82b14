"""Training objectives: losses as functions of per-token log-probabilities."""

from burnish.objectives.base import Objective
from burnish.objectives.kto import KTOObjective
from burnish.objectives.pairwise import DPOObjective, ORPOObjective, SimPOObjective
from burnish.objectives.sft import SFTObjective
from burnish.recipe import Recipe


def create_objective(recipe: Recipe, max_length: int | None) -> Objective:
    kto_weights = recipe.desirable_weight, recipe.undesirable_weight
    objectives = {
        "sft": SFTObjective(),
        "distill": SFTObjective(),  # With a teacher, a runner returns minus each token's KL.
        "dpo": DPOObjective(recipe.beta),
        "orpo": ORPOObjective(recipe.beta),
        "simpo": SimPOObjective(recipe.beta, recipe.gamma),
        "kto": KTOObjective(recipe.beta, *kto_weights, max_length),
    }
    return objectives[recipe.objective]
