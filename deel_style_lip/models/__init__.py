"""Ready networks: the families that we recommend, and those of the hKR paper."""

from deel_style_lip.models.adversarial import AdversarialSequential
from deel_style_lip.models.families import convnet, mlp, relu_network, rnn
from deel_style_lip.models.paper import ARCHITECTURES, METHODS, Architecture, from_paper
from deel_style_lip.models.segmentation import unet

__all__ = [
    "ARCHITECTURES",
    "METHODS",
    "AdversarialSequential",
    "Architecture",
    "convnet",
    "from_paper",
    "mlp",
    "relu_network",
    "rnn",
    "unet",
]
