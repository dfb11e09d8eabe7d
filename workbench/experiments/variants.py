"""The names of the usual variants, and the statuses that are no fault."""

BASELINE, AS_IS, UNJITTED, COARSENED = "jit(grad)", "jit", "grad, no jit", "coarsened"
WITHOUT_PHI = "without phi"

#: These say what a rival cannot do, which is a finding.
OUT_OF_REACH = "unsupported", "timeout", "memory"
