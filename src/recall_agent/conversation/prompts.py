"""What memory says to the chat model. Small models repeat examples, so there are none."""

from recall_agent.memory.retrieval.context import CONTEXT_RULES

MEMORY_RULES = f"""\
{CONTEXT_RULES} <summary> holds this conversation's earlier turns, and <this_chat> the user's \
instructions for it. With no tool call, what the user tells you is remembered, and what they ask \
you not to keep is left out."""

NOTHING_KNOWN = "You know nothing of the user beyond this chat. If you lack something, ask."
MEMORY_UNAVAILABLE = "Your memory can't be reached just now. Say so if the user relies on it."
INCOGNITO = "This conversation is incognito: you recall nothing and will remember nothing."
SPACES = "The user may have you remember things for these groups only: {names}."

SUMMARY_REQUEST = """\
Summary so far: {summary}

Rewrite that summary to cover the conversation above too, in at most {words} words, in its \
language. Keep names, figures, decisions and open tasks. Answer with the summary alone."""

CALL_CANCELLED = "This call was cancelled before it finished."
CALL_TIMED_OUT = "Timed out after {seconds:g} s. The call may still take effect."
MASKED_RESULT = '[Masked to save tokens. To see it: read_tool_result(tool_call_id="{id}")]'
MORE_PAGES = '[Page {page} of {count}. Next: read_tool_result(tool_call_id="{id}", page={next})]'
DROPPED_RESULT = "[Masked to save tokens. To see it, repeat the call.]"
TRUNCATED_RESULT = "[Truncated: this is part {page} of {count}.]"
CALL_UNREADABLE = "The arguments were not valid JSON. Try again."

NOT_ASKED = "Nothing was deleted: the user's message asks to forget nothing that is stored."
NOT_DELETED_YET = "Nothing has been deleted."
CHECKED_LATER = "Not stored yet: the user's message is read after your reply."
PREVIEW = """\
Nothing is deleted yet. This would delete {counts}:
{items}
Tell the user so in their language, and ask whether to go ahead. Their answer settles it."""
FORGOTTEN = "Forgotten: {counts}. Do not repeat what it was."
NOT_ALL_FORGOTTEN = (
    "Deleted {counts}, but its words remain in {remaining} that the user did not ask to "
    "forget. Tell the user that, and do not say that it is gone."
)
ONLY_THE_REQUEST = (
    "Nothing was stored about that as far as a search shows, and this request is not kept."
)
AGREED = "You asked whether to delete something, and this message agrees."
DECLINED = "The user did not agree to the deletion, so nothing was deleted."
