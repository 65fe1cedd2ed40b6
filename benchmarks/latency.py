"""The time to decode one sentence, and the BLEU, of trained runs. They take turns on each line."""

import argparse
import statistics
import time

import t2t
from t2t import metrics, runtime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "runs", nargs="+", help="Each is RUN:BEAM_SIZE, or that and :RESCORING_RUN."
    )
    parser.add_argument("--source", required=True, help="Tokenized text, a sentence a line.")
    parser.add_argument("--reference", required=True)
    parser.add_argument("--timed", type=int, default=200, help="How many lines are timed.")
    flags = parser.parse_args()
    runtime.tune_for_command()
    runtime.import_tensorflow()
    from t2t.data_generators.text_files import read_parallel

    sources, references = zip(*read_parallel((flags.source, flags.reference)), strict=True)
    models, bleus = {}, {}
    for name in flags.runs:
        run, beam, *rescorer = name.split(":")
        models[name] = t2t.load(run, rescore_with="".join(rescorer)), int(beam)
        outputs = models[name][0].decode(sources, beam_size=int(beam))  # This also traces.
        bleus[name] = metrics.texts.bleu(outputs, [references], "none").score
    seconds: dict[str, list[float]] = {name: [] for name in models}
    for line in sources[: flags.timed]:
        for name, (model, beam_size) in models.items():
            started = time.perf_counter()
            model.decode([line], beam_size=beam_size)
            seconds[name].append(time.perf_counter() - started)
    for name, times in seconds.items():
        mean = 1000 * statistics.mean(times)
        print(f"{name}: BLEU {bleus[name]:.1f}, mean {mean:.1f} ms a sentence")


if __name__ == "__main__":
    main()
