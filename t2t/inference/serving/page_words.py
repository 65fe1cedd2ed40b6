"""What the page says of its model. All of it comes from the features, and none from the data."""

from t2t.inference.serving.service import Service
from t2t.models.model import estimates, is_headless, is_searched, is_tagger

_CLASSES_SHOWN = 8
# Built-in problems whose features do not say enough: what a model does, and what to type.
_PROBLEMS = {
    "g2p_cmudict": ("It turns English spelling into phonemes.", "An English word"),
    "translate_ende": ("It translates English into German.", "An English sentence"),
    "translate_enfr": ("It translates English into French.", "An English sentence"),
    "summarize_": ("It summarises news articles.", "An article"),
}


def of(service: Service) -> dict[str, str]:
    model, given, problem = service.reader, service.reader.given, service.run.problem
    kind = "A recording" if given.audio else "An image" if given.is_image else "A video clip"
    kind = "A .npy file of frames" if given.is_frames and not given.audio else kind
    kind = kind if model.takes_files else "A text" if model.has_inputs else "The start of a text"
    score = "The score is a log-probability, adjusted for length. Nearer to 0 is likelier."
    if model.has_probabilities:
        labels = service.run.model.vocabulary_of("targets")
        names = getattr(labels, "tokens", [])[:_CLASSES_SHOWN]
        more = ", …" * (labels.vocab_size > len(names))
        does = f"It chooses among {labels.vocab_size:,} classes: {', '.join(names)}{more}."
        score = "Each class has the probability that the model gives it."
    elif is_headless(service.run.model):
        does, score = "It turns a text into a vector.", ""
    elif estimates(service.run.model):
        does, score = "It gives a text a number.", ""
    elif is_tagger(service.run.model):
        does, score = "It tags each word of a text.", "The score is a log-probability."
    elif model.takes_chats:
        does, kind = "It answers a message.", "A message"
    elif model.takes_files:
        does = "It writes down what it hears." if given.is_frames else "It describes what it sees."
    elif model.has_inputs:
        does = "It turns a text into another, as in the pairs that it was trained on."
    else:
        does = "It continues a text."
    for start, words in _PROBLEMS.items():
        if problem.startswith(start) and not problem.endswith("_rev"):
            does, kind = words
    is_whole = "line_breaks" in given.whitespace or not model.has_inputs
    is_written = is_searched(service.run.model) and not model.is_classifier
    takes = "file" if model.takes_files else "text" if is_whole else "lines"
    return {
        "does": does,
        "streams": "yes" * (model.transcribes or is_written),
        "hears": "yes" * bool(given.audio),
        "kind": kind if is_whole or model.takes_files else f"{kind}, or one on each line",
        "takes": "chat" if model.takes_chats else takes,
        "measure": "Probability" if model.has_probabilities else "Score",
        "score": score,
        "too_long": service.too_long,
    }
