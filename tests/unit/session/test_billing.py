from msgspec.structs import replace

from corral.actors.providers.adapter import Profile
from corral.actors.session import errors
from corral.actors.session.messages import GetPrice, PriceLoaded, ProfileLoaded, Restored
from corral.protocol.api.errors import ErrorCode
from corral.protocol.api.results import Usage
from corral.protocol.config.file import Price
from corral.protocol.messages.instructions import Finished, Progress, UsageUpdated
from corral.protocol.messages.keepers import Spawn, Terminate
from corral.protocol.messages.usage import BillStored, StoreBill
from tests.unit.session.harness import AGENT, make_turn


def send_cost(harness, cost_usd):
    return harness.send_update("usage_update", cost={"amount": cost_usd, "currency": "USD"})


def start_budgeted_turn(harness):
    harness.prompt(make_turn(prompt=None))
    harness.step(make_turn(2, budgeted=True))
    harness.step(ProfileLoaded(Profile(reports_cost=True)))


def test_report_waits_for_price_lookup(harness):
    harness.prompt(make_turn())
    usage = {"inputTokens": 2_000_000, "outputTokens": 1_000_000}
    request = harness.send_update("token_usage", usage=usage, model="m").get_one(GetPrice)
    effects = harness.end_turn()
    assert effects.get_one(Progress).is_finalizing and not effects.get_all(Finished)
    report = harness.step(PriceLoaded(request, Price(3, 10))).get_one(Finished)
    assert report.completion.usage == Usage(2_000_000, 1_000_000, 16)


def test_budget_with_unpriced_model_prevents_launch(harness):
    harness.step(make_turn(agent=replace(AGENT, model="m"), budgeted=True))
    request = harness.step(Restored(None, 0)).get_one(GetPrice)
    assert not harness.step(ProfileLoaded(Profile())).get_all(Spawn)
    report = harness.step(PriceLoaded(request)).get_one(Finished)
    assert report.completion.error.code == ErrorCode.BUDGET_UNPRICED


def test_budgeted_turn_reports_usage_to_fence(harness):
    start_budgeted_turn(harness)
    assert send_cost(harness, 0.5).get_one(UsageUpdated).usage.cost_usd == 0.5


def test_budgeted_turn_without_usage_cannot_succeed(harness):
    start_budgeted_turn(harness)
    assert harness.end_turn().get_one(Finished).completion.error == errors.NO_USAGE.error


def test_usage_after_turn_is_billed_to_its_key_until_stored(harness):
    harness.prompt(make_turn())
    harness.end_turn()
    bill = send_cost(harness, 0.5).get_one(StoreBill)
    assert (bill.number, bill.usage.cost_usd) == (1, 0.5)
    assert harness.advance_time(1).get_one(StoreBill) == bill
    assert harness.step(BillStored(bill.index, bill.usage, is_over_budget=True)).get_one(Terminate)
    assert harness.session.state.bills[0].retry_at is None
