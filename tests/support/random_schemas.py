"""Seeded JSON schemas of the kinds that clients send."""

import random

NAMES = ["name", "age", "id", "tags", "città", "type", "is ok", 'a"b', "items", "größe"]
PATTERNS = [r"^[A-Z]{2}-\d{3}$", r"^(yes|no)!?$", r"^.{1,4}$", r"^[^a-m]{2}$", r"^\w [^x]$", "^[äöü]{1,3}$"]


def scalar(rng):
    low = rng.randint(-50, 50)
    return rng.choice(
        [
            {"type": "boolean"},
            {"type": "string", "maxLength": rng.randint(1, 12)},
            {"type": ["string", "null"], "minLength": 2, "maxLength": 5},
            {"type": "string", "pattern": rng.choice(PATTERNS)},
            {"type": "string", "format": rng.choice(["ipv4", "uuid", "date", "date-time"])},
            {"type": "integer", "minimum": low, "maximum": low + rng.randint(0, 300)},
            {"type": "integer", "exclusiveMinimum": low, "maximum": low + 40, "multipleOf": rng.randint(1, 7)},
            {"type": "number", "minimum": low / 4, "exclusiveMaximum": low / 4 + 2.5},
            {"enum": rng.sample(["red", "grün", "a\nb", "", 1.5, None, True, [1]], 3)},
            {"const": rng.choice(["\\", 7, {"k": "v"}])},
        ]
    )


def record(rng, depth, definitions):
    names = rng.sample(NAMES, rng.randint(1, 3))
    return {
        "type": "object",
        "properties": {name: value(rng, depth - 1, definitions) for name in names},
        "required": [name for name in names if rng.random() < 0.7],
        "additionalProperties": False,
    }


def value(rng, depth, definitions):
    def inner():
        return value(rng, depth - 1, definitions)

    match rng.randrange(9) if depth > 0 else None:
        case 0:
            return record(rng, depth, definitions)
        case 1:
            return {"type": "array", "items": inner(), "minItems": rng.randint(0, 2), "maxItems": 2}
        case 2:
            return {"type": "array", "prefixItems": [inner(), inner()], "items": False}
        case 3:
            return {"anyOf": [inner(), inner()]}
        case 4:
            definition = inner()
            definitions[name := f"d{len(definitions)}"] = definition
            return {"$ref": f"#/$defs/{name}"}
        case _:
            return scalar(rng)


def random_schema(seed):
    """Every value has a bounded length, so that even a model that writes noise comes to an end."""
    definitions = {}
    return record(random.Random(seed), 3, definitions) | {"$defs": definitions}
