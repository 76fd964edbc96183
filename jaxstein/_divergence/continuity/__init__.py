"""Whether Stein's identity applies: is the function continuous, and is its derivative right?

`switches` lists the places where a program could jump, with help from `signs`. `search` walks along
paths to where each one flips, `observing` them, and compares the two sides. `verdicts` weighs such
searches over the `trials` of typical parameters. `survey` asks for one on the cheapest of the
`stand_ins` that settles the matter, and remembers it. It is a search and not a proof.
"""
