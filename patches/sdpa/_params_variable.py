"""The variable for an `SDPAParams`. Imports Dynamo."""

from __future__ import annotations

import torch

from dynamo_polyfills.hooks import tracing
from dynamo_polyfills.hooks.stand_ins import Record


class Params(Record):
    def as_proxy(self) -> torch.fx.Proxy:
        """Build the object in the graph after all, for a function that was allowed there."""
        output = tracing.current().output
        fields = tuple(field.as_proxy() for field in self.fields.values())
        proxy = output.create_proxy("call_function", self.kind, fields, {})
        proxy.node.meta["example_value"] = self.kind(*torch.fx.map_arg(proxy.node.args, _example))
        return proxy


def _example(node: torch.fx.Node) -> object:
    return node.meta["example_value"]
