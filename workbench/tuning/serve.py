"""The worker process: it reads a parcel and then requests, and writes a trial for each."""

from workbench.experiments.processes import serve
from workbench.tuning.parcel import evaluator_from

if __name__ == "__main__":
    serve(evaluator_from)
