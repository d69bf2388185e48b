"""Settings, and the profiles that set them (profiles.toml)."""

import tomllib
from importlib.resources import files
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from subreg_lib.checks import check_choice

Share = Annotated[float, Field(ge=0, le=1)]
_TABLES = tomllib.loads(files("subreg_lib").joinpath("profiles.toml").read_text(encoding="utf-8"))
PROFILES: dict[str, dict[str, Any]] = _TABLES["profiles"]
RUNS: dict[str, dict[str, Any]] = _TABLES["runs"]
PLAN_KEYS = ("label", "method", "start")  # a run's other keys are settings


class Config(BaseModel):
    """Frozen and validated. The defaults are paper A's recipe; docs/settings.md explains each."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    # What the notebooks load. `sr.train` takes its model and data as arguments instead.
    model: str = "deit_tiny_patch16_224.fb_in1k"
    model_options: dict[str, Any] = {}
    dataset: str = "demo"

    # Every training method
    seed: NonNegativeInt = 0
    epochs: PositiveInt = 5
    batch_size: PositiveInt = 32
    lr: PositiveFloat = 1e-4
    lr_warmup: Share = 0.1
    weight_decay: NonNegativeFloat = 0.05
    max_grad_norm: PositiveFloat = 1.0
    min_crop: Share | None = None  # None, for these two: only where that is shown to keep the labels
    flip: bool | None = None
    tuning: Literal["full", "linear", "mlp", "shallow", "deep"] = "full"
    prompts: PositiveInt = 10
    plain_epochs: NonNegativeInt = 0
    val_limit: PositiveInt = 1000
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    workers: NonNegativeInt | None = None
    processes: PositiveInt = 1

    # The search
    regions: Literal["grid", "slico"] = "grid"
    grid: Annotated[int, Field(ge=2, le=32)] | None = None
    fill: Literal["black", "mean"] = "black"
    threshold: Share = 0.7

    # The ranking loss
    subr_weight: NonNegativeFloat = 0.1
    score_weights: tuple[NonNegativeFloat, NonNegativeFloat, NonNegativeFloat] = (1.0, 1.0, 1.0)
    search: Literal["exact", "draft"] = "exact"
    pairs: PositiveInt | None = None
    exact_recipe: bool = False  # overrides the two above, which profiles set for speed
    margin: Share = 0.05
    min_confidence: Share = 0.8
    max_area: Share = 0.5

    # The consistency loss
    consistency_transforms: tuple[str, ...] = ("flip", "shift", "zoom")
    consistency_weight: NonNegativeFloat = 15.0
    consistency_anchor: NonNegativeFloat = 20.0
    consistency_sharpen: Annotated[float, Field(ge=1)] = 1.75

    # The other regularisers
    shortcut_classes: tuple[str, ...] = ()  # those that "transplant" repairs
    gc_weight: NonNegativeFloat = 25.0
    gc_shrink: bool = False
    cgc_weight: NonNegativeFloat = 0.5
    cgc_temperature: PositiveFloat = 0.5
    pooled_cam: bool = False
    mirror_weight: NonNegativeFloat = 10.0
    mirror_anchor: NonNegativeFloat = 5.0
    mirror_views: PositiveInt = 2

    # How test images are explained, and how many the notebooks take; None means all
    test_search: Literal["exact", "draft"] = "exact"
    search_limit: PositiveInt | None = None
    dense_limit: PositiveInt | None = None
    scorecam_limit: PositiveInt | None = None
    equivariance_limit: PositiveInt | None = None

    def __init__(self, **settings: Any) -> None:
        for name in settings:
            check_choice("setting", name, type(self).model_fields)
        try:
            super().__init__(**settings)
        except ValidationError as error:
            faults = (f"{fault['loc'][0]}={fault['input']!r}: {fault['msg']}." for fault in error.errors())
            raise ValueError("Bad setting " + " ".join(faults)) from None

    @property
    def search_fields(self) -> dict[str, Any]:
        """The fields of a Search that training and evaluation share."""
        return self.model_dump(include={"regions", "grid", "fill", "threshold"})

    def replace(self, **settings: Any) -> Config:
        return Config(**self.model_dump() | settings)

    @classmethod
    def from_profile(cls, profile: str, run: str | None = None, **settings: Any) -> Config:
        """A profile's settings; with `run`, as the notebooks train that run. Keywords override both."""
        merged = plan(profile, run, settings.get("model")) | settings
        return cls(**{key: value for key, value in merged.items() if key in settings or key not in PLAN_KEYS})


def plan(profile: str, run: str | None, model: str | None = None) -> dict[str, Any]:
    """Settings and PLAN_KEYS. Later layers win: the profile, its model, the run, and their entries for that run."""
    check_choice("profile", profile, PROFILES)
    table = PROFILES[profile]
    model = model or next(iter(table["models"]))
    of_model = dict(table["models"].get(model, {}))
    runs_of_model = of_model.pop("runs", {})
    merged = {"model": model} | table["settings"] | of_model
    if run is not None:
        check_choice("run", run, RUNS)
        for layer in (RUNS, table.get("runs", {}), runs_of_model):
            # An entry under the run's family, such as "prompts", stands for all of that family.
            merged |= layer.get(RUNS[run].get("family", ""), {}) | layer.get(run, {})
        merged.pop("family", None)
    return merged
