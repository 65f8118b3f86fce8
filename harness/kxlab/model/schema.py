"""The JSON Schema of result.json."""

import json

import msgspec

from kxlab.model.result import Result


def render_schema() -> str:
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return json.dumps(dialect | msgspec.json.schema(Result), indent=1) + "\n"
