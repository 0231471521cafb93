"""Measures redaction's false negatives, false positives and run time. See docs/benchmarks.md."""

import argparse
import base64
import random
import re
import string
import time
import uuid
from collections.abc import Callable, Iterator
from datetime import date
from itertools import accumulate, pairwise
from pathlib import Path

from rich.console import Console
from rich.table import Table
from stdnum import iban, luhn

from benchmarks.datasets import DATASETS
from recall_agent.memory.redaction import redact

CASES_PER_KIND = 1_000
TEXT_LENGTHS = (10_000, 100_000, 1_000_000)
ALPHANUMERIC = string.ascii_letters + string.digits
HEX = "0123456789abcdef"
WORDS = ("heron", "maple", "tiger", "lantern", "pickle", "winter", "falcon", "biscuit", "violet")

rng = random.Random()


def generate_string(alphabet: str, length: int) -> str:
    return "".join(rng.choices(alphabet, k=length))


def generate_digits(length: int) -> str:
    return generate_string(string.digits, length)


def format_groups(text: str, sizes: tuple[int, ...], separators: tuple[str, ...]) -> str:
    groups = (text[start:end] for start, end in pairwise(accumulate(sizes, initial=0)))
    return rng.choice(separators).join(filter(None, groups))


def generate_card_number() -> str:
    groups_of_four = (4, 4, 4, 4)
    issuers = [
        ("4", groups_of_four),
        ("51", groups_of_four),
        ("2221", groups_of_four),
        ("6011", groups_of_four),
        ("3528", groups_of_four),
    ]
    issuer, sizes = rng.choice(
        [*issuers, ("37", (4, 6, 5)), ("36", (4, 6, 4)), ("62", (*groups_of_four, 3))]
    )
    number = issuer + generate_digits(sum(sizes) - len(issuer) - 1)
    return format_groups(number + luhn.calc_check_digit(number), sizes, ("", " ", "-", ".", "  "))


def generate_iban() -> str:
    bank = generate_string(string.ascii_uppercase, 4)
    accounts = {
        "DE": generate_digits(18),
        "FR": generate_digits(23),
        "NO": generate_digits(11),
        "GB": bank + generate_digits(14),
    }
    country, account = rng.choice(list(accounts.items()))
    number = country + iban.calc_check_digits(f"{country}00{account}") + account
    return format_groups(rng.choice([number, number.lower()]), (4,) * 7, ("", " "))


def generate_vendor_key() -> str:
    url_safe = ALPHANUMERIC + "-_"
    prefix, alphabet, length = rng.choice(
        [
            ("sk-", ALPHANUMERIC, 48),
            ("sk-proj-", url_safe, 156),
            ("sk-ant-api03-", url_safe, 95),
            ("sk_live_", ALPHANUMERIC, 24),
            ("ghp_", ALPHANUMERIC, 36),
            ("glpat-", url_safe, 20),
            ("hf_", string.ascii_letters, 34),
            ("AKIA", string.ascii_uppercase + "234567", 16),
            ("AIza", url_safe, 35),
            (f"xoxb-{generate_digits(12)}-{generate_digits(12)}-", ALPHANUMERIC, 24),
            (
                f"eyJ{generate_string(url_safe, 33)}.eyJ{generate_string(url_safe, 60)}.",
                url_safe,
                43,
            ),
        ]
    )
    return prefix + generate_string(alphabet, length)


def generate_private_key() -> str:
    label = rng.choice(["", "RSA ", "EC ", "OPENSSH ", "ENCRYPTED "]) + "PRIVATE KEY-----"
    body = base64.encodebytes(rng.randbytes(rng.randint(48, 1200))).decode()
    return f"-----BEGIN {label}\n{body}-----END {label}".replace(
        "\n", rng.choice(["\n", "\r\n", "\\n", " "])
    )


def generate_password() -> str:
    word, other = rng.sample(WORDS, 2)
    generated = generate_string(ALPHANUMERIC + "!#$%&*+-_", rng.randint(10, 20))
    return rng.choice([word, word + generate_digits(2), f"{word.title()}{other}!", generated])


def generate_phone_number() -> str:
    formats = ["###-###-####", "(###) ### ####", "+44 #### ######", "+49 ### ########"]
    return re.sub("#", lambda _: generate_digits(1), rng.choice(formats))


def generate_date() -> str:
    formats = ["%Y-%m-%d", "%d/%m/%Y", "%d.%m.%y", "%Y%m%d", "%B %d, %Y", "%Y%m%d120000"]
    return date.fromordinal(rng.randint(720_000, 745_000)).strftime(rng.choice(formats))


def generate_order_id() -> str:
    ids = [
        f"{generate_digits(3)}-{generate_digits(7)}-{generate_digits(7)}",
        f"ORD-{generate_digits(8)}",
        generate_digits(rng.randint(6, 19)),
    ]
    return rng.choice([*ids, "1Z" + generate_string(string.ascii_uppercase + string.digits, 16)])


def generate_digest() -> str:
    return rng.choice(
        [
            generate_string(HEX, rng.choice([7, 32, 40, 64])),
            str(uuid.UUID(generate_string(HEX, 32))),
        ]
    )


GENERIC_TEMPLATES = (
    "{}",
    "Use {} for this.",
    "Is it ({})?",
    '{{"value": "{}"}}',
    "It failed:\n{}\nWhy?",
)
LABELLED_TOKEN_TEMPLATES = (
    "API_KEY={}",
    "my token is {}.",
    '"secret": "{}",',
    "Authorization: Bearer {}",
)
LABELLED_PASSWORD_TEMPLATES = (
    "My password is {}",
    "the wifi password's {}, if you need it",
    "Password: {}\nUser: kim",
    'password = "{}"',
    "I set the password for my router to {} yesterday.",
    "log in with password {}",
    "PGPASSWORD={} psql",
)
URL_TEMPLATES = ("postgres://kim:{}@db:5432/app", "git clone https://kim:{}@example.org/a.git")
UNLABELLED_PASSWORD_TEMPLATES = ("Log in as kim with {}", "kim / {}")
ORDER_TEMPLATES = ("Order {} is late.", "My order number is {}", "Where is #{}?", "Any news of {}?")

CaseGenerators = dict[str, tuple[Callable[[], str], tuple[str, ...]]]
SECRETS: CaseGenerators = {
    "Card number": (generate_card_number, GENERIC_TEMPLATES),
    "IBAN": (generate_iban, GENERIC_TEMPLATES),
    "Social security number": (
        lambda: format_groups(generate_digits(9), (3, 2, 4), ("-", " ")),
        GENERIC_TEMPLATES,
    ),
    "Key with a vendor's prefix": (
        generate_vendor_key,
        GENERIC_TEMPLATES + LABELLED_TOKEN_TEMPLATES,
    ),
    "Other token, named as one": (
        lambda: generate_string(rng.choice([HEX, ALPHANUMERIC]), 32),
        LABELLED_TOKEN_TEMPLATES,
    ),
    "Mixed-case token, not named": (
        lambda: generate_string(ALPHANUMERIC, rng.randint(24, 64)),
        GENERIC_TEMPLATES,
    ),
    "Private key": (generate_private_key, GENERIC_TEMPLATES),
    "Password in a URL": (generate_password, URL_TEMPLATES),
    "Password, named as one": (generate_password, LABELLED_PASSWORD_TEMPLATES),
    "Password, not named": (generate_password, UNLABELLED_PASSWORD_TEMPLATES),
    "Hexadecimal token, not named": (lambda: generate_string(HEX, 32), GENERIC_TEMPLATES),
}
NON_SECRETS: CaseGenerators = {
    "Date": (generate_date, GENERIC_TEMPLATES),
    "Phone number": (generate_phone_number, GENERIC_TEMPLATES),
    "Order id": (generate_order_id, ORDER_TEMPLATES),
    "Hash or UUID": (generate_digest, GENERIC_TEMPLATES),
}
TIMING_INPUTS = {
    "Prose": "We met at 10:30 and walked to the station, where the key question came up. ",
    "Digits": "4111 ",
    "Codes": "de12 ",
    "One long word": "aB3",
    "Cue words": "password is key: token=",
    "Secrets": "my password is hunter2. ",
    "Unfinished URLs": "://a:",
}


def generate_cases(
    generate_value: Callable[[], str], templates: tuple[str, ...]
) -> Iterator[tuple[str, str]]:
    for _ in range(CASES_PER_KIND):
        value = generate_value()
        yield value, rng.choice(templates).format(value)


def is_leaked(secret: str, text: str) -> bool:
    """Return whether a 4-character substring unique to `secret` remains after redacting `text`."""
    redacted, surrounding_text = (
        re.sub(r"\[redacted [^]]+]", "\0", redact(text)),
        text.replace(secret, "\0"),
    )
    substrings = (secret[start : start + 4] for start in range(len(secret) - 3))
    return any(
        substring in redacted and substring not in surrounding_text for substring in substrings
    )


def load_dataset_texts(data_directory: Path) -> Iterator[tuple[str, set[str]]]:
    for name in ("locomo", "beam", "prefeval"):
        histories = DATASETS[name](data_directory)
        yield name, {message.content for history in histories for message in history.messages}


def measure_redaction_ms(text: str) -> float:
    start = time.process_time()
    redact(text)
    return (time.process_time() - start) * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the directory that contains the datasets")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--show", action="store_true", help="print each misclassified text")
    options = parser.parse_args()
    rng.seed(options.seed)

    error_table = Table("Error", "Text", "Count", "Of")

    def report_errors(error: str, name: str, misclassified: list[str], total: int) -> None:
        error_table.add_row(error, name, f"{len(misclassified):,}", f"{total:,}")
        for text in misclassified if options.show else ():
            redacted_lines = redact(text).splitlines()
            changed = [line for line in text.splitlines() if line not in redacted_lines]
            print(f"{error}, {name}:", changed or repr(text))

    for name, kind in SECRETS.items():
        report_errors(
            "Miss",
            name,
            [text for value, text in generate_cases(*kind) if is_leaked(value, text)],
            CASES_PER_KIND,
        )
    non_secrets = [
        (name, [text for _, text in generate_cases(*kind)]) for name, kind in NON_SECRETS.items()
    ]
    for name, texts in [*non_secrets, *(load_dataset_texts(options.data) if options.data else ())]:
        report_errors("False alarm", name, sorted(t for t in texts if redact(t) != t), len(texts))

    timing_table = Table(
        "CPU ms, best of 3", *(f"{length:,} characters" for length in TEXT_LENGTHS)
    )
    for name, unit in TIMING_INPUTS.items():
        inputs = (unit * (length // len(unit)) for length in TEXT_LENGTHS)
        timing_table.add_row(
            name, *(f"{min(map(measure_redaction_ms, [text] * 3)):.1f}" for text in inputs)
        )
    Console().print(error_table, timing_table)


if __name__ == "__main__":
    main()
