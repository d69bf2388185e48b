"""Measure how a Vision Transformer's explanations change under a flip or zoom, and train that away."""

from subreg_lib.version import __version__
lazy from subreg_lib.attribution.explain import explain
lazy from subreg_lib.attribution.explanation import Explanation
lazy from subreg_lib.attribution.search import Search
lazy from subreg_lib.batches import load_batch
lazy from subreg_lib.comparison import compare
lazy from subreg_lib.config import Config
lazy from subreg_lib.data.catalog import load_dataset
lazy from subreg_lib.data.images import Dataset, ImageSet
lazy from subreg_lib.evaluation import evaluate
lazy from subreg_lib.losses.base import Regulariser
lazy from subreg_lib.losses.consistency import ConsistencyLoss
lazy from subreg_lib.losses.gradcam import ContrastiveGradCAMLoss, GradCAMConsistencyLoss
lazy from subreg_lib.losses.mirror import MirrorConsistencyLoss
lazy from subreg_lib.losses.ranking import SubmodularRankingLoss
lazy from subreg_lib.losses.transplant import TransplantLoss
lazy from subreg_lib.models.export import export
lazy from subreg_lib.models.inputs import preprocess, set_preprocessing
lazy from subreg_lib.models.loading import load_model
lazy from subreg_lib.models.outputs import set_multi_label
lazy from subreg_lib.runs import Run, read_run
lazy from subreg_lib.shortcuts import find_shortcuts
lazy from subreg_lib.training import train
lazy from subreg_lib.transforms import Transform

__all__ = [
    "Config",
    "ConsistencyLoss",
    "ContrastiveGradCAMLoss",
    "Dataset",
    "Explanation",
    "GradCAMConsistencyLoss",
    "ImageSet",
    "MirrorConsistencyLoss",
    "Regulariser",
    "Run",
    "Search",
    "SubmodularRankingLoss",
    "Transform",
    "TransplantLoss",
    "__version__",
    "compare",
    "evaluate",
    "explain",
    "export",
    "find_shortcuts",
    "load_batch",
    "load_dataset",
    "load_model",
    "preprocess",
    "read_run",
    "set_multi_label",
    "set_preprocessing",
    "train",
]
