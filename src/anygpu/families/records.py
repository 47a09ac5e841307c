"""Every family's record. The doctor judges each without the paths that failed before it, so loops and products lead."""

from anygpu.families.attention.record import ATTENTION
from anygpu.families.ctc.record import CTC
from anygpu.families.dense.record import DENSE
from anygpu.families.fourier.record import FOURIER
from anygpu.families.grouped.record import GROUPED
from anygpu.families.loops.record import GENERATED_LOOPS
from anygpu.families.matmul.record import MATMUL
from anygpu.families.recurrent.record import RECURRENT
from anygpu.families.sampling.record import SAMPLING
from anygpu.families.scan.record import SCAN
from anygpu.families.scatter.record import SCATTER
from anygpu.families.sort.record import SORT
from anygpu.families.sparse.record import SPARSE
from anygpu.families.vision.record import VISION

FAMILIES = (
    GENERATED_LOOPS,
    MATMUL,
    GROUPED,
    ATTENTION,
    RECURRENT,
    FOURIER,
    DENSE,
    SPARSE,
    SORT,
    SCAN,
    SCATTER,
    SAMPLING,
    CTC,
    VISION,
)
