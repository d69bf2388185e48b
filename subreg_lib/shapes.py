"""Names for the tensor shapes that recur."""

from jaxtyping import Bool, Float, Int
from torch import Tensor

type Images = Float[Tensor, "batch channel height width"]  # always normalised, as the model takes them
type Labels = Int[Tensor, " batch"]
type Logits = Float[Tensor, "batch classes"]
type Scores = Float[Tensor, " batch"]
type Tokens = Float[Tensor, "batch token dim"]
type Heads = Float[Tensor, "batch head token dim"]
type Maps = Float[Tensor, "batch height width"]
type LabelMaps = Int[Tensor, "batch height width"]  # region ids, 0 to n - 1 in each image
type Keep = Bool[Tensor, "view region"]  # True: the region is shown
type Sides = Bool[Tensor, "2 batch region"]  # candidates' kept views, then their removed ones
