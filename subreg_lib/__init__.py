"""Measure how a Vision Transformer's explanations change under a flip or zoom, and train that away."""

from subreg_lib.attribution.explain import explain, preprocess
from subreg_lib.attribution.explanation import Explanation
from subreg_lib.batches import load_batch
from subreg_lib.config import Config
from subreg_lib.data.catalog import load_dataset
from subreg_lib.data.images import Dataset, ImageSet
from subreg_lib.evaluation import evaluate
from subreg_lib.losses.gradcam import ContrastiveGradCAMLoss, GradCAMConsistencyLoss
from subreg_lib.losses.mirror import MirrorConsistencyLoss
from subreg_lib.losses.ranking import SubmodularRankingLoss
from subreg_lib.models.export import export
from subreg_lib.models.loading import load_model
from subreg_lib.models.preprocessing import set_preprocessing
from subreg_lib.runs import Run, read_run
from subreg_lib.training import train
from subreg_lib.version import __version__

__all__ = [
    "Config",
    "ContrastiveGradCAMLoss",
    "Dataset",
    "Explanation",
    "GradCAMConsistencyLoss",
    "ImageSet",
    "MirrorConsistencyLoss",
    "Run",
    "SubmodularRankingLoss",
    "__version__",
    "evaluate",
    "explain",
    "export",
    "load_batch",
    "load_dataset",
    "load_model",
    "preprocess",
    "read_run",
    "set_preprocessing",
    "train",
]
