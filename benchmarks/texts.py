"""The prompts behind the headline figures. Nothing was tuned on them."""

OPENINGS = [
    "By the time the ferry reached the island, the storm had",
    "Bread rises because",
    "The museum announced on Friday that its new wing",
    "Dear Ms. Okafor,\n\nThank you for your letter about",
    "In 1848, a series of revolutions swept",
    "I have been keeping bees for six years, and the one thing nobody told me",
    "def merge_intervals(intervals):\n",
    "Le marché du samedi était presque vide quand",
]
_NOTE = (
    "The comittee met on Thursday to discus the new bridge over the river. Several members said that the old one "
    "was no longer safe, and that repairs would cost more then a replacement. The engineer explaned that work could "
    "begin in the spring if the money was aproved by the end of the year. A resident asked wether the footpath would "
    "stay open, and was told that it would be closed for about two months."
)
_CODE = """def total_price(items, tax):
    result = 0
    for item in items:
        if item.quantity > 0:
            result += item.price * item.quantity
    if result > 100:
        result -= result * 0.05
    return round(result * (1 + tax), 2)"""
_NOTICE = (
    "The library opens at nine on weekdays and closes at six in the evening. Members may borrow up to twelve books at "
    "a time, and may keep them for three weeks. The reading room on the second floor is kept silent. Members who "
    "return a book late pay ten cents for each day, up to the price of the book. A cafe is planned for next year."
)
EDITS = [
    f"Correct the spelling in this paragraph, and change nothing else:\n\n{_NOTE}",
    f"Rewrite this function with the variable `result` renamed to `total`:\n\n{_CODE}",
    f"Copy out, word for word, the sentences that are about members:\n\n{_NOTICE}",
]
_FIELDS = {
    "first_name": {"type": "string"},
    "last_name": {"type": "string"},
    "age_in_years": {"type": "integer"},
    "home_town": {"type": "string"},
    "occupation": {"type": "string"},
    "number_of_children": {"type": "integer"},
    "owns_a_car": {"type": "boolean"},
}
PERSON = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}
PEOPLE = [
    f"Describe this made-up person as JSON: {about}"
    for about in (
        "Ines Duarte, 41, is a baker in Porto with two children and no car.",
        "Tom Whitlock drives his three kids around Leeds, where he teaches. He turned 52 in May.",
        "At 29, Mei Tanaka, a nurse from Osaka, has neither children nor a car.",
        "Samir Haddad is a retired pilot of 67. He lives in Lyon, has one daughter, and owns an old van.",
    )
]
QUESTIONS = {
    "prose": [
        "Explain to a curious teenager why the sea has tides.",
        "Write a short letter to a neighbour whose tree has fallen on your fence.",
        "What made the printing press so important?",
    ],
    "code": [
        "Write a Python function that finds the longest run of equal items in a list, with an example.",
        "Write a JavaScript class for a queue with a fixed capacity.",
        "Write a C function that counts the words in a string.",
    ],
    "lists": [
        "List ten things to check before buying a used bicycle.",
        "Give me numbered steps for repotting a house plant.",
        "Name eight rivers, with one fact about each.",
    ],
}
