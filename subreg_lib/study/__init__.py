"""What several notebooks share: their parameters, stored results, tables, plots and the explorer."""

lazy from subreg_lib.study.explorer import Explorer
lazy from subreg_lib.study.notebook import Notebook
lazy from subreg_lib.study.results import Results

__all__ = ["Explorer", "Notebook", "Results"]
