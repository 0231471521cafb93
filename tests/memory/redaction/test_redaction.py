"""Fake secrets are concatenated from substrings so that secret scanners do not flag a fork."""

import string
from datetime import datetime
from uuid import UUID

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from stdnum import iban, luhn

from recall_agent.memory.redaction import redact, secrets_in

CARD = "4111" + "1111" * 3
SPACED_CARD = "4111" + " 1111" * 3
RANDOM_TOKEN = "q7Zp2LmX" + "9vB4nR8s" + "T1wK6yHd" + "3JfC5gAe"
HEX_TOKEN = "9f86d081" + "884c7d65" + "9a2feaa0" + "c55ad015"
JWT = ".".join(["ey" + "JhbGciOiJIUzI1NiJ9", "ey" + "JzdWIiOiJkYW5hIn0", RANDOM_TOKEN])
KEY_START = "-----BEGIN RSA PRIV" + "ATE KEY-----"
KEY_END = "-----END RSA PRIV" + "ATE KEY-----"

fast_settings = settings(derandomize=True, database=None, deadline=None, max_examples=200)

SECRETS = {
    "card number": [
        ("Pay with {}.", CARD),
        ("Pay with {} 12/29 please", SPACED_CARD),
        ("Since 2019 {} is my card", SPACED_CARD),
        ("{}", SPACED_CARD.replace(" ", "-")),
        ("{}", SPACED_CARD.replace(" ", ".")),
        ("{}", SPACED_CARD.replace(" ", " - ")),
        ("{}", SPACED_CARD.replace(" ", "\N{NO-BREAK SPACE}")),
        ("Amex {}", "3782 " + "822463 " + "10005"),
        ("カード番号は{}です", "４１１１" + "１１１１" * 3),
    ],
    "social security number": [
        ("It is {}.", "536-" + "22-1987"),
        ("It is {}.", "536 " + "22 1987"),
        ("My SSN is {}", "536" + "221987"),
    ],
    "IBAN": [
        ("Send it to {} by Friday", "DE89 3704 " + "0044 0532 0130 00"),
        ("{} then call me", "be68 5390 " + "0754 7034"),
        ("iban={};", "GB82WEST" + "12345698765432"),
    ],
    "token": [
        ("401 with {}.", "sk-" + "proj-" + RANDOM_TOKEN),
        ("({})", "gh" + "p_" + RANDOM_TOKEN),
        ("id {}", "AK" + "IA" + "J4Q7ZP2LMXVB4NRS"),
        ("Cookie {}", JWT),
        ("Authorization: Bearer {}", HEX_TOKEN),
        ("Authorization: Basic {}", "ZGFuYTpo" + "dW50ZXIy"),
        ("export SOME_TOKEN={} && run", HEX_TOKEN),
        ('{{"apiKey": "{}", "retries": 3}}', HEX_TOKEN),
        ('"{{\\"client_secret\\": \\"{}\\"}}"', HEX_TOKEN),
        ("GET /v1?api_key={}&page=2", HEX_TOKEN),
        ("My token for the billing service is {}, and it fails", HEX_TOKEN),
        ("Error 403 on 2024-03-01 for {}", "acme_" + "live_" + HEX_TOKEN),
        ("Why is {} refused?", RANDOM_TOKEN),
    ],
    "private key": [
        ("Here:\n{}\nIs it valid?", f"{KEY_START}\n{RANDOM_TOKEN}\nAb==\n{KEY_END}"),
        ('{{"pem": "{}\\n"}}', f"{KEY_START}\\n{RANDOM_TOKEN}\\n{KEY_END}"),
        ("{}\nand then it was cut off", f"{KEY_START}\r\n{RANDOM_TOKEN}\r\n{HEX_TOKEN}"),
        ("{}", f"{KEY_START}\n{RANDOM_TOKEN}\nq7Z"),
    ],
    "password": [
        ("postgres://dana:{}@db.example.org/app", "p@ss" + "word"),
        ("redis://:{}@cache", "hunter2"),
        ("my password is {}", "hunter2"),
        ("My password is {}, don't tell.", "sunshine"),
        ("my password is {} and I like it", "purple monkey dishwasher"),
        ("my passphrase is {}", "correct horse battery staple"),
        ('the password is "{}" now', "too short"),
        ("The user's wifi password: {}", "hunter2"),
        ("The user's wifi_password: {}", "marmalade"),
        ("The user's password for the office router is {}.", "Tr0ub4dor&3"),
        ("I changed my password to {}", "Hunter.2024!"),
        ("I have reset your password to {}.", "sunshine"),
        ("The password to the safe is {}", "sunshine"),
        ("Make it so: password to {}", "hunter2"),
        ("My 1Password password is {}", "blue-heron"),
        ("A temporary password is {}", "sunshine"),
        ("my password is {}", "Blue(Sky)42"),
        ("my password is {}", "MyPassword!"),
        ("my password is {}", "blue_heron"),
        ("my password is {}", "password"),
        ("{} is my email password", "hunter2"),
        ("DB_PASSWORD={}\nDB_PORT=5432", "sunshine"),
        ("log in with password {}", "Lanternwinter!"),
        ("log in with password {}", "uN$LhRpMcbQS"),
        ("login dana, pw {}", "hunter2"),
        ("Mein Passwort ist {}", "hunter2"),
        ("パスワードは{}です。", "hunter2"),
    ],
    "PIN": [
        ("My PIN is {}.", "4821"),
        ("The user's bank card pin: {}", "4821"),
        ("exp 12/29 cvv {}", "123"),
    ],
}

NON_SECRET_TEXTS = [
    "See you on 2024-03-01, 01/02/2024 or 1.2.2024 at 10:30.",
    "Call 415-555-0134, (415) 555 0199 or +49 151 1234 5678.",
    "Order 112-4567890-1234567 and order number " + CARD,
    "Part no. 536-22-1987, ISBN 978-0-306-40615-7",
    "In 2021 2022 2023 2024 the ratio was 0." + CARD,
    "request id: " + RANDOM_TOKEN,
    "commit " + HEX_TOKEN + "a3bf4f1b",
    "https://docs.example.org/d/" + RANDOM_TOKEN + "/edit",
    "my password is too short",
    "My password is wrong, and the password was changed on Monday.",
    "The password is 12 characters long.",
    "I forgot my password yesterday. Which password manager is best?",
    "I lost the password again! Trouble with password recovery, and the password APIs.",
    "A password is required to log in.",
    "We use 1Password to manage onboarding. Enter your password to unlock the laptop.",
    "The password is case-sensitive. The password is twelve characters long.",
    "The password is case sensitive.",
    "Reset your password to keep the account safe. Change the password to continue.",
    "A strong password is key. 1Password is software. Password: minimum length applies.",
    "The key is consistency. The secret is self-discipline.",
    "The primary key is customer_id, and the cache key is user:1234.",
    "Connect the LED to pin 13. Pin it to the top.",
    "def login(user: str, password: str) -> None:",
    "password = request.form['password']",
    "connect(user=user, password=password)",
    "const token = jwt.sign(payload, process.env.JWT_SECRET);",
    "api_key = os.environ['OPENAI_API_KEY']",
    "OPENAI_API_KEY=your-api-key-here",
    "Authorization: Bearer <token>",
    "postgres://dana:${DB_PASSWORD}@db:5432/app",
    "max_tokens=100000000, sk-learn-is-a-fine-library",
    "AbstractSingletonProxyFactoryBean2Test",
]


@pytest.mark.parametrize(
    ("kind", "template", "secret"),
    [(kind, *case) for kind, cases in SECRETS.items() for case in cases],
)
def test_only_the_secret_is_replaced(kind: str, template: str, secret: str) -> None:
    assert redact(template.format(secret)) == template.format(f"[redacted {kind}]")


@pytest.mark.parametrize("text", NON_SECRET_TEXTS)
def test_non_secret_text_is_unchanged(text: str) -> None:
    assert redact(text) == text


def test_number_with_invalid_checksum_is_unchanged() -> None:
    text = f"{CARD[:-1]}2 and DE88 3704 0044 0532 0130 00"
    assert redact(text) == text


def build_digit_strategy(count: int) -> st.SearchStrategy[str]:
    return st.text(string.digits, min_size=count, max_size=count)


@fast_settings
@given(
    st.sampled_from(["4", "5", "6"]),
    build_digit_strategy(14),
    st.sampled_from(["", " ", "-", "  ", "\n"]),
)
def test_any_card_in_any_spacing_is_replaced(issuer: str, account: str, separator: str) -> None:
    number = issuer + account + luhn.calc_check_digit(issuer + account)
    spaced = separator.join(number[start : start + 4] for start in range(0, 16, 4))
    assert redact(f"Use {spaced}, thanks") == "Use [redacted card number], thanks"


@fast_settings
@given(build_digit_strategy(18))
def test_any_iban_is_replaced(account: str) -> None:
    number = iban.format(f"DE{iban.calc_check_digits('DE00' + account)}{account}")
    assert redact(f"Use {number} from now") == "Use [redacted IBAN] from now"


@fast_settings
@given(st.datetimes(), st.uuids(), st.binary(min_size=20, max_size=20), st.integers(0, 2 * 10**12))
def test_timestamps_and_ids_are_unchanged(
    at: datetime, uuid: UUID, digest: bytes, epoch: int
) -> None:
    text = f"At {at} or {at.isoformat()} or {epoch}, job {uuid} built {digest.hex()}"
    assert redact(text) == text


FRAGMENTS = [
    *(template.format(secret) for cases in SECRETS.values() for template, secret in cases),
    *(secret for cases in SECRETS.values() for _, secret in cases),
    *["password", " is ", "token", "pin", "[redacted token]", "[redacted", *" \n:=\"'-.]1a"],
]


@fast_settings
@given(st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=12).map("".join))
def test_redaction_is_idempotent(text: str) -> None:
    redacted = redact(text)
    assert redact(redacted) == redacted


@pytest.mark.parametrize("unit", ["1", "1 ", "-", "a", "password is ", "key=", "://a:", KEY_START])
def test_secret_is_detected_after_long_repetitive_input(unit: str) -> None:
    prefix = unit * (60_000 // len(unit))
    assert redact(f"{prefix}\n\nSo, my password is hunter2").endswith("[redacted password]")


@pytest.mark.parametrize(
    ("template", "secret"), [case for cases in SECRETS.values() for case in cases]
)
def test_known_secret_is_replaced_without_a_keyword(template, secret):
    known_secrets = secrets_in(template.format(secret))
    assert secret in known_secrets
    assert secret not in redact(f"İyi. {secret} will do.", known_secrets).replace("[redacted", "")


@pytest.mark.parametrize(
    ("known_secret", "text", "expected"),
    [
        ("hunter2X9z", "hunter2X9z is short, myhunter2X9z1 too", "* is short, my*1 too"),
        ("sunshine", "Sunshine is weak", "* is weak"),
        ("sunshine", "不要用sunshine了", "不要用*了"),
        ("123", "123 is on order 41234", "* is on order 41234"),
        ("art", "Start with art.", "Start with *."),
        ("a", "a cat", "a cat"),
    ],
)
def test_known_secret_is_replaced_unless_part_of_another_word(known_secret, text, expected):
    redacted = redact(text, [known_secret])
    assert redacted == expected.replace("*", "[redacted secret]")
    assert redact(redacted, [known_secret, "secret"]) == redacted
