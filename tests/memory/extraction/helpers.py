import re

from recall_agent.testing import notes


def build_responder(claims):
    """Return a model callback that emits `claims`, resolving `replaces` regexes to fact numbers."""

    def respond(prompt):
        known_facts = re.findall(r"^Known fact (\d+): (.*)", prompt[-1].text, re.M)

        def get_fact_number(pattern):
            return pattern and next(int(n) for n, line in known_facts if re.search(pattern, line))

        return notes(
            *(
                claim_fields | {"replaces": get_fact_number(claim_fields.get("replaces"))}
                for claim_fields in claims
            )
        )

    return respond
