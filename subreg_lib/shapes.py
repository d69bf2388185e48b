"""Names for the tensor shapes that recur."""

from typing import TypeAlias

from jaxtyping import Bool, Float, Int
from torch import Tensor

Images: TypeAlias = Float[Tensor, "batch channel height width"]  # always normalised, as the model takes them
Labels: TypeAlias = Int[Tensor, " batch"]
Logits: TypeAlias = Float[Tensor, "batch classes"]
Scores: TypeAlias = Float[Tensor, " batch"]
Tokens: TypeAlias = Float[Tensor, "batch token dim"]
Heads: TypeAlias = Float[Tensor, "batch head token dim"]
Maps: TypeAlias = Float[Tensor, "batch height width"]
LabelMaps: TypeAlias = Int[Tensor, "batch height width"]  # region ids, 0 to n - 1 in each image
Keep: TypeAlias = Bool[Tensor, "view region"]  # True: the region is shown
Sides: TypeAlias = Bool[Tensor, "2 batch region"]  # candidates' kept views, then their removed ones
