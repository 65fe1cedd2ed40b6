"""For programs that feed t2t its data, or serve it a loss or an automaton."""

from t2t.bridge.child import Edges, Request, feed, serve

__all__ = ["Edges", "Request", "feed", "serve"]
