"""From data and a radius to a trained model, with nothing to tune."""

from deel_style_lip.recipes.plans import RECIPES, Plan, default_epsilon, plan
from deel_style_lip.recipes.training import Trained, train

__all__ = ["RECIPES", "Plan", "Trained", "default_epsilon", "plan", "train"]
