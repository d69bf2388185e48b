"""A widget for stepping through explanations in JupyterLab. Anywhere else it is a picture."""

import html
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import ipywidgets as widgets
from torch import nn

from subreg_lib.attribution.explain import explain
from subreg_lib.attribution.explanation import Explanation
from subreg_lib.models.inputs import preprocess
from subreg_lib.progress import watched
from subreg_lib.study import plots
from subreg_lib.study.tables import LABELS
from subreg_lib.transforms import TRANSFORMS

# Each choice's keywords for `explain`.
CHOICES: dict[str, dict[str, Any]] = {"Drafted search": {"search": "draft"}, "Exact search": {"search": "exact"}}
CHOICES |= {label: {"method": name} for name, label in LABELS.items() if name not in ("uniform", "center")}


class Explorer:
    """`models` and `images` are by name. A model may be a function that loads it, called when it is first chosen."""

    def __init__(
        self,
        models: Mapping[str, nn.Module | Callable[[], nn.Module]],
        images: Mapping[str, Any],
        explainer: str = "Drafted search",
    ) -> None:
        self._models, self._images = dict(models), images
        self._explanation = cache(self._explain)
        self.choices = {
            "image": widgets.Dropdown(options=list(images)),
            "model": widgets.Dropdown(options=list(models)),
            "explainer": widgets.Dropdown(options=list(CHOICES), value=explainer),
            "transform": widgets.Dropdown(options=list(TRANSFORMS)),
        }
        self.picks = widgets.IntSlider(min=0, description="picks", layout={"width": "60%"})
        self.status, self.picture = widgets.HTML(), widgets.Image(format="jpeg", layout={"max_width": "100%"})
        self._shown = self._compute()
        self._draw()
        for name, choice in self.choices.items():
            choice.description = name
            choice.observe(self._choose, "value")
        self.picks.observe(self._draw, "value")
        self.picks.continuous_update = False  # a drag would queue a drawing for every step
        menus = widgets.HBox(list(self.choices.values()), layout={"flex_flow": "row wrap"})
        self.widget = widgets.VBox([menus, self.picks, self.status, self.picture])

    def _explain(self, image: str, model: str, explainer: str, transform: str | None = None) -> Explanation:
        if not isinstance(network := self._models[model], nn.Module):
            network = self._models[model] = network()
        tensor, target = preprocess(network, self._images[image]), None
        if transform:  # for the original's class
            tensor, target = TRANSFORMS[transform](tensor[None])[0], self._explanation(image, model, explainer).target
        return explain(network, tensor, target=target, **CHOICES[explainer])

    def _compute(self) -> tuple[Explanation, Explanation, str]:
        *same, transform = (choice.value for choice in self.choices.values())
        original, moved = self._explanation(*same), self._explanation(*same, transform)
        self._shown, self.picks.disabled = (original, moved, transform), original.path is None
        if original.path:
            self.picks.max, self.picks.value = len(original.path.order), original.path.stop(original.threshold)
        return self._shown

    def _choose(self, _: object) -> None:
        self.status.value, self.picture.layout.visibility = "Explaining... an exact search can take minutes.", "hidden"
        try:
            self._compute()
            self._draw()
        except KeyboardInterrupt:
            self.status.value = "Stopped. Change a choice to go on."
        except Exception as error:  # a widget's callback has no cell to raise in
            self.status.value = html.escape(str(error), quote=False)
        else:
            self.status.value, self.picture.layout.visibility = "", "visible"

    def _draw(self, _: object = None) -> None:
        (e, moved, transform), picks = self._shown, self.picks.value
        views = {"original": e, plots.VIEWS[transform]: moved}
        figure, [row] = plots.panels(1, 5 if e.path else 4, 2.2, 2.55)
        for (left, right), (view, x) in zip((row[:2], row[2:4]), views.items(), strict=True):
            title = f"{view}, {picks} picks: p = {x.path.kept[picks]:.2f}" if x.path else view
            plots.picture(left, x.cutout(picks) if x.path else x.picture, title)
            plots.picture(right, x.overlay(), f"heat map for {x.label}")
        if e.path:
            plots.insertion_curves(row[4], views)
            row[4].axvline(e.path.area[picks], color="black", linewidth=1)
        self.picture.value = plots.as_bytes(figure, "jpg")

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        live = self.widget._repr_mimebundle_() if watched() else {}
        return live | {"image/jpeg": bytes(self.picture.value), "text/plain": "Explorer (interactive in JupyterLab)"}
