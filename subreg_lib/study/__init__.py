"""What the notebooks are made of: named runs, their stored results, and the tables and figures drawn from those."""

from subreg_lib.study import claims, plots, tables
from subreg_lib.study.explorer import Explorer
from subreg_lib.study.notebook import open_audit, open_study
from subreg_lib.study.results import Results
from subreg_lib.study.study import Study

__all__ = ["Explorer", "Results", "Study", "claims", "open_audit", "open_study", "plots", "tables"]
