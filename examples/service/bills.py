"""What a bill is, and how a request in words is read: all of it, or none of it."""

import re
from decimal import Decimal

from pydantic import BaseModel, ValidationError, field_validator
from pydantic_core import PydanticCustomError

MOST_BILLS = 20
LARGEST_AMOUNT = Decimal(1_000_000_000)

# "1,20" and "1.200" mean different amounts in different countries, so neither is an amount here.
AMOUNT = re.compile(r"\$?([1-9]\d{0,2}(,\d{3})+|\d+)(\.\d\d?)?", re.ASCII)
JOINERS = re.compile("[\u200c\u200d]")  # invisible, but part of the spelling in Persian or Hindi
BILL = re.compile(r"(?i)(?:please )?(?:pay )?(?P<amount>.+?) to (?P<to>.+)")
NEXT_BILL = re.compile(r"(?i),? and (?=(?:pay )?\$?\d)")


class Bill(BaseModel):
    amount: Decimal
    to: str

    @field_validator("amount", mode="before")
    @classmethod
    def read_amount(cls, typed: object) -> Decimal:
        text = str(typed).strip()
        if not AMOUNT.fullmatch(text):
            raise PydanticCustomError("amount", "Write the amount as in 1200 or 1,200.50.")
        amount = Decimal(text.removeprefix("$").replace(",", ""))
        if not 0 < amount <= LARGEST_AMOUNT:
            message = f"The amount must be from 0.01 to {LARGEST_AMOUNT:,}."
            raise PydanticCustomError("amount", message)
        return amount

    @field_validator("to")
    @classmethod
    def read_payee(cls, typed: str) -> str:
        payee = " ".join(typed.split())
        visible = JOINERS.sub("", payee).strip()
        if not (visible and len(payee) <= 100 and visible.isprintable()):
            raise PydanticCustomError("payee", "Name the payee, in up to 100 visible characters.")
        return payee


def read_request(text: str) -> list[Bill]:
    """The bills in "pay 300 to ACME and 20 to Initech". An unclear part is a ValueError."""
    if not re.search(r"(?i)\d|\bpay\b", text):
        return []  # only a remark
    parts = NEXT_BILL.split(" ".join(text.split()))
    if len(parts) > MOST_BILLS:
        raise ValueError(f"A request can have up to {MOST_BILLS} bills.")
    return [read_bill(part) for part in parts]


def read_bill(text: str) -> Bill:
    found = BILL.fullmatch(text)
    # In "5 to ACME and ten to Initech", a second bill would pass for part of the payee's name.
    if not found or re.search(r"(?i)\b(to|pay)\b", found["to"]):
        raise ValueError(f'"{text}" is unclear. Write as in "pay 300 to ACME and 20 to Initech".')
    try:
        return Bill(**found.groupdict())
    except ValidationError as error:
        raise ValueError(f'"{text}" is unclear. {error.errors()[0]["msg"]}') from None
