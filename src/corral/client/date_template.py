"""The `{date}` placeholder in a batch's key and branches."""

from datetime import date

DATE_PLACEHOLDER = "{date}"


def insert_date(template: str, local_date: date) -> str:
    return template.replace(DATE_PLACEHOLDER, local_date.isoformat())
