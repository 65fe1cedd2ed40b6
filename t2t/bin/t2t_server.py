"""Serves a trained run over TensorFlow Serving's REST protocol, with a page to try it at /."""

import re

from t2t import runtime
from t2t.bin.command import Command, entry_point
from t2t.errors import UserError, import_extra
from t2t.search.options import DecodeOptions

_BODY_OF_SPEECH = 100 * 2**20


def _add_flags(command: Command) -> None:
    command.add_run_flags(takes_several=True)
    command.add_worker_gpu()
    command.add("host", "127.0.0.1", "The address to listen on. There is no authentication.")
    command.add("port", 8501, "0 takes any free port.")
    command.add("model_name", "t2t", "The name in /v1/models/<name>:predict.")
    command.add("max_body_bytes", 2**20, "A larger request gets 413. For speech it is 100 MiB.")
    command.add("max_queue", 1024, "The most inputs that wait. A request beyond that gets 503.")


@entry_point("t2t-server", __doc__, _add_flags)
def main(flags: Command) -> None:
    if not re.fullmatch(r"[\w.-]+", flags.model_name, re.ASCII):
        raise UserError("--model_name must be ASCII letters, digits, _, - and dots.")
    if flags.port > 65535 or not (flags.max_body_bytes and flags.max_queue and flags.host):
        raise UserError("--port is at most 65535, and no other flag can be 0 or empty.")
    options = DecodeOptions.create(*flags.decode_hparams)  # A mistake does not wait for the model.
    for module in "starlette", "uvicorn":
        import_extra(module, "serve")
    from t2t.inference.serving import listening

    # Before the model is loaded, so that a port which is taken is known at once.
    with listening.bound(flags.host, flags.port) as socket:
        runtime.start(flags.worker_gpu)
        from t2t.inference.runs import Run
        from t2t.inference.serving import routes, service

        run = Run.open(flags.output_dir, flags.checkpoint_path, flags.t2t_usr_dir, options)
        run.keep_graphs(flags.t2t_usr_dir)
        with service.Service(run, flags.decode_hparams, flags.max_queue) as served:
            is_usual = flags.is_given("max_body_bytes") or not served.reader.given.audio
            most = flags.max_body_bytes if is_usual else _BODY_OF_SPEECH
            app = routes.make_app(served, flags.model_name, most)
            listening.serve(app, socket)
