"""How a conjugate gradient iteration stands. The later ones are worse."""

CONVERGED, RUNNING, STAGNATED, BAD_PRECONDITIONER, BAD_MATRIX, NOT_FINITE = range(6)
