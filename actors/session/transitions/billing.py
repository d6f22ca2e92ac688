"""Records usage, looks up prices and checks budgets.

Usage outside a prompted turn becomes a Bill for the latest operation that used the agent's process.
"""

from corral.actors.providers import ADAPTERS
from corral.actors.providers.adapter import Profile
from corral.actors.providers.events import UsageReport
from corral.actors.session import errors, pricing
from corral.actors.session.context import SessionContext
from corral.actors.session.messages import SETTINGS, GetPrice, PriceLoaded
from corral.actors.session.pricing import Account, Bill
from corral.actors.session.state import ActiveTurn
from corral.actors.session.transitions import stop
from corral.protocol.config.file import KINDS_THAT_REPORT_COST
from corral.protocol.messages import keepers
from corral.protocol.messages.base import get_fence_address
from corral.protocol.messages.instructions import UsageUpdated
from corral.protocol.messages.usage import BillStored, StoreBill
from corral.protocol.storage.records import Completion

BILL_RETRY_S = 1.0


def handle_usage_report(context: SessionContext, event: UsageReport) -> None:
    turn, report = context.attached_turn, pricing.validate_report(event)
    if turn is None or turn.stage != "prompted":
        if report:
            _add_to_bill(context, report)
    elif report is None:
        stop.conclude_turn(context, turn, errors.INVALID_USAGE)
    else:
        pricing.add_report(turn, report)
        advance_usage(context, turn)


def handle_price_loaded(context: SessionContext, event: PriceLoaded) -> None:
    context.clear_pending(repr(event.request))
    turn = context.state.active_turn
    if turn and event.request == _get_missing_turn_price(context, turn):
        turn.loaded_price = event
    for bill in context.state.bills:
        if event.request == pricing.get_missing_price(context.id, bill, bill.model):
            bill.loaded_price = event


def advance_usage(context: SessionContext, turn: ActiveTurn) -> None:
    """Request the price that `turn` needs, and report its usage whenever that has changed."""
    if context.state.process and context.attached_turn:
        context.state.process.payer = turn.key, turn.number
    if turn.report is None:
        if request := _get_missing_turn_price(context, turn):
            context.request_once(repr(request), SETTINGS, request)
    elif _update_usage(context, turn, turn.task.agent.model):
        send_usage(context, turn)


def send_usage(context: SessionContext, turn: ActiveTurn) -> None:
    if turn.usage and turn.task.budgeted:
        update = UsageUpdated(turn.number, turn.usage, turn.model, turn.task.index)
        context.send(get_fence_address(turn.key), update)


def is_priced(context: SessionContext, turn: ActiveTurn) -> bool:
    """Whether no pending price lookup can change the usage or the result of `turn`."""
    has_nothing_to_price = turn.report is None and not turn.task.budgeted
    return has_nothing_to_price or _get_missing_turn_price(context, turn) is None


def check_budget_enforceable(turn: ActiveTurn, profile: Profile) -> Completion | None:
    """Return a failure if the cost of `turn` could not be computed."""
    agent = turn.task.agent
    if turn.task.argv or agent.kind in KINDS_THAT_REPORT_COST or profile.reports_cost:
        return None  # `exec` has no model, and the agents that it starts are metered themselves
    if not ADAPTERS[agent.kind].REPORTS_USAGE:
        return errors.UNMETERED
    has_price = turn.loaded_price and turn.loaded_price.price
    return None if has_price else errors.build_unpriced(agent.model)


def is_cost_missing(turn: ActiveTurn) -> bool:
    """Under a budget, a turn whose cost is unknown must not succeed."""
    is_metered = turn.task.budgeted and ADAPTERS[turn.task.agent.kind].REPORTS_USAGE
    return is_metered and turn.delivered and (turn.usage is None or turn.usage.cost_usd is None)


def close_bills(context: SessionContext) -> None:
    """The provider's running total restarts from zero at the end of each turn."""
    for bill in context.state.bills:
        bill.is_open = False


def handle_bill_stored(context: SessionContext, event: BillStored) -> None:
    for bill in context.state.bills:
        if bill.index == event.index:
            bill.stored_usage = event.usage
            # The fence's release spares the process after any later turn, even a rejected one.
            is_payer = _get_payer(context) == (bill.key, bill.number) and not context.attached_turn
            if event.is_over_budget and is_payer and (handle := context.agent_handle):
                stop.stop_agent(context, handle)


def advance_bills(context: SessionContext) -> None:
    for bill in list(context.state.bills):
        _update_bill(context, bill)
        has_price = pricing.get_missing_price(context.id, bill, bill.model) is None
        if has_price and bill.retry_at is None and not _is_open(context, bill):
            context.state.bills.remove(bill)
            if not context.needs_keeper_files(bill.process):
                context.send_to_keepers(keepers.Discard(bill.process))


def _get_missing_turn_price(context: SessionContext, turn: ActiveTurn) -> GetPrice | None:
    """Before the first report, use the requested model, so that the lookup overlaps the turn."""
    agent = turn.task.agent
    if turn.report:
        return pricing.get_missing_price(context.id, turn, agent.model)
    if agent.model is None or turn.completion or not ADAPTERS[agent.kind].REPORTS_USAGE:
        return None
    request = GetPrice(context.id, (agent.model,), agent.kind not in KINDS_THAT_REPORT_COST)
    return None if pricing.has_price(turn, request) else request


def _update_usage(context: SessionContext, account: Account, requested_model: str | None) -> bool:
    """Price `account` or request a missing price. Return whether `account.usage` has changed."""
    while not (request := pricing.get_missing_price(context.id, account, requested_model)):
        if not account.unpriced_calls:
            break
        pricing.price_oldest_call(account)
    if request:
        context.request_once(repr(request), SETTINGS, request)
    if request or account.report is None:
        return False
    usage = pricing.compute_usage(account, account.report)
    if usage == account.usage:
        return False
    account.usage = usage
    data = {
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "cost_usd": usage.cost_usd,
        "model": pricing.get_model(account, requested_model),
    }
    context.transcript.add_event("usage", data=data)
    return True


def _add_to_bill(context: SessionContext, report: UsageReport) -> None:
    process, payer, bills = context.state.process, _get_payer(context), context.state.bills
    if not (process and payer):
        return
    if not (bills and _is_open(context, bills[-1])):
        index = context.allocate_request_number()
        bills.append(Bill(*payer, index, process.name, process.adapter.setup.model))
    pricing.add_report(bills[-1], report)
    _update_bill(context, bills[-1])


def _update_bill(context: SessionContext, bill: Bill) -> None:
    has_changed = _update_usage(context, bill, bill.model)
    if bill.usage is None or (bill.usage == bill.stored_usage and not has_changed):
        bill.retry_at = None
    elif has_changed or bill.retry_at is None or bill.retry_at <= context.now:
        bill.retry_at = context.now + BILL_RETRY_S
        model = pricing.get_model(bill, bill.model)
        message = StoreBill(context.id, bill.number, bill.index, bill.usage, model)
        context.send(get_fence_address(bill.key), message)


def _is_open(context: SessionContext, bill: Bill) -> bool:
    process = context.state.process
    is_same_process = process is not None and process.name == bill.process
    return bill.is_open and is_same_process and _get_payer(context) == (bill.key, bill.number)


def _get_payer(context: SessionContext) -> tuple[str, int] | None:
    """Return the key and phase number. A checkpoint without `payer` has only `finished_turn`."""
    process, finished_turn = context.state.process, context.state.finished_turn
    if turn := context.attached_turn:
        return turn.key, turn.number
    if process and process.payer:
        return process.payer
    return (finished_turn.key, finished_turn.number) if process and finished_turn else None
