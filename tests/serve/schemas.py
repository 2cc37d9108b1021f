"""Ten JSON schemas, and the check of replies under them."""

import json

import jsonschema


def record(**properties):
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


WORD = {"type": "string", "maxLength": 12}
TREE = record(leaf={"type": "boolean"}, children={"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 1})
SCHEMAS = [
    record(name=WORD, age={"type": "integer", "minimum": 0, "maximum": 120}),
    {"enum": ["red", "grün", "青", 7, None]},
    {"type": "array", "items": {"type": "number", "minimum": -1, "exclusiveMaximum": 1}, "minItems": 1, "maxItems": 3},
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    record(day={"type": "string", "format": "date"}, done={"type": "boolean"}),
    {"anyOf": [record(kind={"const": "cat"}, lives={"enum": [7, 9]}), record(kind={"const": "dog"}, name=WORD)]},
    {"$ref": "#/$defs/tree", "$defs": {"tree": TREE}},
    record(a=WORD, b={"type": ["integer", "null"], "multipleOf": 5, "minimum": 0, "maximum": 99}) | {"required": ["b"]},
    {"type": "array", "prefixItems": [{"type": "boolean"}, WORD], "items": False, "minItems": 2},
    record(answer={"type": "string"}),
]


def as_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "it", "strict": True, "schema": schema}}


def sampled_replies(server, **options):
    """How many of 100 sampled replies are valid. The others must be marked as cut."""
    valid = []
    for seed, schema in enumerate(SCHEMAS):
        reply = server.chat(response_format=as_format(schema), n=10, temperature=1, seed=seed, **options)
        assert {choice.finish_reason for choice in reply.choices} <= {"stop", "length"} and len(reply.choices) == 10
        valid.append([choice.message.content for choice in reply.choices if choice.finish_reason == "stop"])
        for text in valid[-1]:
            jsonschema.validate(json.loads(text), schema)
    assert len({text for own in valid for text in own}) > 30
    return [len(own) for own in valid]
