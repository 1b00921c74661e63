"""Score a JSONL or Parquet data set with Ray Data, with one copy of the model in each worker.

    pip install ".[ray]"
    python examples/ray_score.py reviews.jsonl scored/ --workers 2

Each row needs a `text`. The output is JSONL with `logprob`, `perplexity` and `error` added, in no fixed order.
To use a cluster, set RAY_ADDRESS. Every node needs this package, and access to both paths.
"""

import argparse

import pyarrow as pa
import ray

import unembed


class Scorer:
    def __init__(self, model: str, threads: int) -> None:
        self.model = unembed.load(model, threads=threads)

    def __call__(self, batch: pa.Table) -> pa.Table:
        results = list(self.model.score_batch(batch["text"].to_pylist()))
        for name in ("logprob", "perplexity"):
            batch = batch.append_column(name, pa.array([getattr(r, name, None) for r in results], pa.float64()))
        errors = [str(result) if isinstance(result, unembed.UnembedError) else None for result in results]
        return batch.append_column("error", pa.array(errors, pa.string()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("output")
    parser.add_argument("--model", default="smollm2")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1, help="The number of threads in each worker.")
    args = parser.parse_args()

    read = ray.data.read_parquet if args.source.endswith(".parquet") else ray.data.read_json
    rows = read(args.source, override_num_blocks=4 * args.workers).map_batches(
        Scorer,
        fn_constructor_args=(args.model, args.threads),
        compute=ray.data.ActorPoolStrategy(size=args.workers),
        num_cpus=args.threads / 2,  # If the workers reserved every core, reading could never start.
        batch_format="pyarrow",
        batch_size=64,
    )
    rows.write_json(args.output, double_precision=15)


if __name__ == "__main__":
    main()
