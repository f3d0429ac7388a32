"""The work on a tool's schema is bounded, since parsers do it on the event loop."""

from batching.text.grammars.flatten import flatten


def referring(times, target):
    schema = {"$defs": {"target": target}, "allOf": [{"$ref": "#/$defs/target"}] * times}
    return flatten(schema, schema)


def test_required_keys_are_listed_once():
    [alternative] = referring(20, {"required": ["a", "b"]})
    assert alternative["required"] == ["a", "b"]


def test_a_large_schema_that_is_referred_to_many_times_is_given_up():
    large = {"required": [str(number) for number in range(2000)]}
    assert referring(2, large)[0]["required"] == large["required"]
    assert referring(300, large) == [{}]
