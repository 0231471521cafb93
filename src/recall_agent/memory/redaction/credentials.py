"""Redaction rules for private keys, tokens and passwords."""

import re
from itertools import takewhile

from recall_agent.memory.redaction.rule import Rule, is_labelled_as_id

_VENDOR_PREFIX = r"""(?: [sr]k[-_] | gh[pousr]_ | github_pat_ | glpat- | xox[a-z]- | xapp- | hf_
    | A[KS]IA | AIza | ya29\. | GOCSPX- | SG\. | npm_ | pypi- | lsv2_ | gsk_ | xai- | pplx- | tvly-
    | r8_ | whsec_ | shp[a-z]{2}_ | do[opr]_v1_ | dapi | eyJ
    | (?:[A-Za-z]{2,12}[-_])? (?:live|sk|pat|tok|token|key|secret|api) [-_] )"""
_PASSWORD_LABEL = r"""(?: pass[ ]?(?:word|phrase|code) | passw(?:or)?[dt] | (?<![a-z])(?:pwd?|psk)
    | (?<=_)pass | (?<![a-z])pass(?=["']?[:=]) | contraseña | mot[ ]de[ ]passe | senha | wachtwoord
    | пароль | パスワード | 密码 )"""
_PASSWORD_KEYWORDS = ("pass", "pw", "psk", "seña", "senha", "woord", "пароль", "パス", "密码")

# Separates a label from its value: `": "`, ` = `, ` for the bank is now `, ` to `, or a space.
_SEPARATOR = r"""(?:
    (?: [ ]\([^()\n]{1,40}\) | [ ](?:for|to|of|on|at|in|i) (?:[ ][\w'’.@-]{1,40}){1,6}? )??
    (?: [\]"'*\\]{0,3} (?P<sign> [ \t]{0,8} (?: => | := | =(?!=) | [:：] | [ ][-–—](?=[ ]) ) )
      | (?P<verb> (?: ['’]s | [ ](?:is|was|be|will[ ]be) | [ ]to(?![ ](?:the|my|our|your)[ ]) )
          (?:[ ](?:now|still|just|set[ ]to|changed[ ]to))? (?:[:,]|(?=\s)) )
      | [ ](?:ist|est?|é)(?=[ ]) | [は是] )
    (?:\*\*(?=\s))? (?(verb) \s{0,8} | [ \t]{0,8} (?:(?<!=)\r?\n)? )
  | [ ](?!password[ ]) )"""
# An unquoted value ends at a space, at the next URL parameter, or at Chinese or Japanese text.
_UNQUOTED = r"""(?: (?!&\w{1,30}=) [^\s"`\u3000-\u9fff，] )"""
# Lowercase words may follow an unquoted value. A lookahead captures them without consuming them.
_VALUE = rf"""(?P<quote> \\?["'`“‘「] )?
    (?=(?P<value> (?(quote) [^"'`”’」\n]{{1,200}}+ (?=["'`”’」])
                          | {_UNQUOTED}++ (?:[ ][a-z]{{1,20}}\b){{0,7}} ))) {_UNQUOTED}*+"""

_PLACEHOLDER_PATTERN = re.compile(
    r"""(?x) <.* | \$?\{.* | %\(?\w*\)?s | \$[A-Z_]+ | [*x.•…]+ | [A-Z]+(?:_[A-Z]+)+
    | (?i:your|enter)[\W_].*\D"""
)
_CODE_PATTERN = re.compile(
    r"""(?x) [({\[!]* [A-Za-z_]\w* (?: [(\[].* | (?:\??\.[A-Za-z_]+)+ (?:[(\[].*)? )
    | (?=[A-Za-z_]+$) .* (?i:pass|pw|token|secret|key) .* | [\W_]* | https?://.*"""
)
_NON_WORD_PATTERN = re.compile(r"\d|[!#$%&*+]\w|[a-z][A-Z]{2}|[A-Z]{2}[a-z]{2}|^[A-Z]\w+[!#$%&]")
# "1Password" is a product. "A password is" and "each password is" start a general statement.
_GENERIC_SUBJECT_PATTERN = re.compile(
    r"(?i)\b(?:1|(?:an?|each|every|any|no) (?:(?!new|temp)[a-z-]+ )?)$"
)
# "Password to" precedes a value only after one of these verbs, as in "I set my password to".
_CHANGE_PATTERN = re.compile(r"(?i)\b(?:chang|(?:re)?set|updat|switch|rotat|put)[^.!?\n]*$")
_INFINITIVE_PATTERN = re.compile(
    r"[a-z]+ (?:the|an?|your|their|it|them|in|into|access)\b|(?:continue|proceed)\b"
)
# Words that describe a password and are not part of it.
_STOP_WORD_PATTERN = re.compile(
    r"""(?ix) \w{3,}(?:ed|ing|ly|[ai]ble|ive|ous|ful|less|ant|ent|ial|tion) | \w\w?
    | the|and|but|for|not|too|very|way|all|any|its|our|you|your|his|her|their|this|that|what|which
    | with|from|over|under|about|because|when|then|than|also|always|never|often|still|just|now|only
    | quite|rather|pretty|much|more|most|least|some\w*|no\w*|same|one|there|here|like|please|btw
    | short|long|weak|strong|easy|hard|simple|complex|good|bad|fine|okay|old|new|safe|unique|right
    | wrong|(?:in)?(?:valid|secure)|incorrect|correct$|empty|blank|secret|private|gone|lost|due|set
    | reset|sent|used|kept|known|unknown|stolen|hidden|written|forgotten|broken|optional|enough
    | mandatory|necessary|temporary|random|yours|mine|theirs|shown|chosen|given|held|made|built|part
    | minimum|maximum|min|max|best|better|worse|identical|similar|case
    | \w+-(?:\w{3,}(?:ed|ing|ive|ant|ent)|only|time|use|proof|specific|free)
    | str|string|text|bytes|true|false|null|nil|await|self"""
)


_LENGTH_UNITS = {"characters", "chars", "digits", "letters", "words"}


def _is_random(text: str) -> bool:
    """Return whether uppercase, lowercase and digits alternate more often than in identifiers."""
    runs = re.findall(r"[A-Z][a-z]{2,}|[A-Z]+|[a-z]+|[0-9]+", text)
    has_all_classes = all(re.search(pattern, text) for pattern in ("[a-z]", "[A-Z]", "[0-9]"))
    return has_all_classes and len(runs) > len(text) / 3


def _is_token(text: str) -> bool:
    """Return whether the candidate token `text` contains more than words and a version number."""
    return any(
        len(part) >= 8 and not re.fullmatch(r"[a-z]*(?:[A-Z][a-z]{2,})*|[A-Z]{,15}", part)
        for part in re.split(r"[\W_]", text)
    ) or bool(re.search(r"(?:\d[\W_]?[A-Za-z]+[\W_]?){3}", text))


def _extract_token(match: re.Match[str]) -> str:
    value = match["value"].rstrip(".")
    return value if _is_token(value) else ""


def _extract_random_token(match: re.Match[str]) -> str:
    return match["value"] if _is_random(match["value"]) and not is_labelled_as_id(match) else ""


def _is_code(match: re.Match[str], value: str) -> bool:
    if match["quote"] or match["verb"]:
        return False
    is_variable = match["sign"] == " =" and re.fullmatch(r"[A-Za-z_]+", value)
    return bool(is_variable or _CODE_PATTERN.fullmatch(value))


def _extract_labelled_value(match: re.Match[str]) -> str:
    """Return the value after a label, or "" if it is a placeholder or a code expression."""
    if match["quote"]:
        value = match["value"].rstrip("\\")
    else:
        value = match["value"].split()[0].rstrip(".,;:)]}?'")
    return "" if _is_code(match, value) or _PLACEHOLDER_PATTERN.fullmatch(value) else value


def _extract_labelled_token(match: re.Match[str]) -> str:
    value = _extract_labelled_value(match)
    return value if " " not in value and _is_token(value) else ""


def _extract_labelled_password(match: re.Match[str]) -> str:
    value = _extract_labelled_value(match)
    has_separator = match["sign"] or match["verb"]
    if not value or (match["quote"] and has_separator):
        return value
    if not has_separator or _is_prose(match):
        return value if len(value) >= 4 and _NON_WORD_PATTERN.search(value) else ""
    if re.fullmatch(r"[^\W\d_]+(?:[-/'’][^\W\d_]+)?[!*]*", value):
        return _extract_passphrase(match["value"])
    return value if len(value) >= 4 else ""


def _is_prose(match: re.Match[str]) -> bool:
    """Return whether the label is followed by a purpose, or names passwords in general."""
    start = match.start()
    if _GENERIC_SUBJECT_PATTERN.search(match.string, max(0, start - 30), start):
        return match["verb"] is not None
    if not (match["verb"] or "").startswith(" to") or match["verb"].endswith(":"):
        return False
    is_change = _CHANGE_PATTERN.search(match.string, max(0, start - 50), start)
    return not is_change or bool(_INFINITIVE_PATTERN.match(match["value"]))


def _extract_passphrase(phrase: str) -> str:
    """Return the leading words that are not a description, such as "purple monkey dishwasher"."""
    words = re.split(r"[.,;:?)]", phrase)[0].split()
    if _LENGTH_UNITS.intersection(words[1:3]):
        return ""
    if len(words) >= 4 and not any(map(_STOP_WORD_PATTERN.fullmatch, words[1:4])):
        return " ".join(words)
    return " ".join(takewhile(lambda w: not _STOP_WORD_PATTERN.fullmatch(w.strip("!*")), words))


def _extract_unless_placeholder(match: re.Match[str]) -> str:
    return "" if _PLACEHOLDER_PATTERN.fullmatch(match["value"]) else match["value"]


CREDENTIAL_RULES = (
    Rule(
        "private key",
        r"""(?P<value> -----BEGIN[A-Z ]{1,20}PRIVATE[ ]KEY[A-Z ]{0,6}-----
        (?: (?:\s|\\[rn])*+
            (?: (?:Proc-Type|DEK-Info|Version|Comment):[^\n\\]*+
              | [A-Za-z0-9+/=]{16,}+
              | [A-Za-z0-9+/=]++ (?= \s*+(?:-----END|=|\Z) | \\[rn] | \.\.\. ) ) )*+
        (?: (?:\s|\\[rn])*+ -----END[A-Z ]{1,40}----- )? )""",
        keywords=("private key",),
    ),
    Rule(
        "password",
        r":// [^\s:/@]{0,100} : (?P<value> [^\s/]{1,200} ) @",
        _extract_unless_placeholder,
        keywords=("://",),
    ),
    Rule(
        "password",
        rf"(?i: {_PASSWORD_LABEL} {_SEPARATOR} ) {_VALUE}",
        _extract_labelled_password,
        _PASSWORD_KEYWORDS,
    ),
    Rule(
        "password",
        rf"""(?<!\S) (?=\S{{0,60}}\d) (?P<value> \S{{4,60}} ) [ ]
        (?i: (?:is|as) [ ] (?:my|the|our) [ ] (?:[\w-]{{1,20}}[ ])? {_PASSWORD_LABEL} )""",
        keywords=_PASSWORD_KEYWORDS,
    ),
    Rule(
        "PIN",
        rf"""(?i: (?<![a-z]) (?: pin | cv[vc]2? | (?:security|door|alarm|gate|access)[ ]code )
        (?:[ _](?:code|number))? {_SEPARATOR} ) ["']? (?P<value> \d{{3,8}} ) (?![\w-])""",
        keywords=("pin", "cv", " code"),
    ),
    Rule(
        "token",
        rf"(?<![A-Za-z0-9_-]) (?P<value> {_VENDOR_PREFIX} [A-Za-z0-9_.-]{{16,}}+ )",
        _extract_token,
        keywords=("_", "-", "akia", "asia", "aiza", "ya29", "sg.", "dapi", "eyj"),
    ),
    Rule(
        "token",
        r"(?i: bearer | authorization\W{1,4}(?:basic|token) ) [ ] (?P<value> [\w.~+/=-]{8,}+ )",
        _extract_token,
        keywords=("bearer", "authorization"),
    ),
    Rule(
        "token",
        rf"(?i: (?: token | secret | credentials? | key ) {_SEPARATOR} ) {_VALUE}",
        _extract_labelled_token,
        keywords=("token", "secret", "credential", "key"),
    ),
    Rule(
        "token",
        r"""(?<![A-Za-z0-9_/+.%-]) (?!sha\d{3}-)
        (?P<value> [A-Za-z0-9_+-]{24} [A-Za-z0-9_+/-]*+ ={0,2} )""",
        _extract_random_token,
    ),
)
