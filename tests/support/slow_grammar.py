def slow_schema(end="."):
    """Each pattern takes a second or so to compile."""
    return {"prefixItems": [{"pattern": f"^(a|bc){{0,{30_000 + index}}}{end}$"} for index in range(300)]}


# A text can be read in more ways with each letter.
AMBIGUOUS = 'root ::= words "\\u0001"\nwords ::= words words words | [a-zA-Z ,.]'
