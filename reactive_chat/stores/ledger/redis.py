"""The ledger in Redis: a hash for each account, updated by scripts, and a set of keys for each period."""

import msgspec

from reactive_chat.stores.backends import Redis
from reactive_chat.stores.ledger.base import VERSION, Counts, Ledger, check_version, translate_decode_errors
from reactive_chat.stores.ledger.records import Account, AccountSnapshot, Reservation, ReservationRequest

# Lua numbers are floats, so amounts remain strings and Redis adds them as 64-bit integers.
# `balance` is the negated used amount. A reservation is stored as "amount max_tokens request".
_PREAMBLE = """
local account, field = KEYS[1], 'hold ' .. ARGV[2]
local version = redis.call('HGET', account, 'version') or ARGV[1]
if version ~= ARGV[1] then return {version, false} end
local reservation = redis.call('HGET', account, field)
local reserved = reservation and string.match(reservation, '^%d+') or '0'
"""
# Reserves the amount, or returns the available amount if that is less.
_RESERVE = f"""{_PREAMBLE}
local limit, negated_amount = ARGV[3], ARGV[4]
redis.call('HSET', account, 'left', limit)
redis.call('HINCRBY', account, 'left', redis.call('HGET', account, 'balance') or '0')
local is_overspent = redis.call('HINCRBY', account, 'left', reserved) < 0
local available = redis.call('HGET', account, 'left')
local fits = not is_overspent and redis.call('HINCRBY', account, 'left', negated_amount) >= 0
redis.call('HDEL', account, 'left')
if not fits then return {{version, available}} end
redis.call('HINCRBY', account, 'balance', reserved)
redis.call('HINCRBY', account, 'balance', negated_amount)
redis.call('HSET', account, 'version', version, field, ARGV[5])
redis.call('SADD', KEYS[2], ARGV[6])
return {{version, false}}
"""
_SETTLE = f"""{_PREAMBLE}
if reservation then
    redis.call('HDEL', account, field)
    redis.call('HINCRBY', account, 'balance', reserved)
    for i = 3, #ARGV, 2 do redis.call('HINCRBY', account, ARGV[i], ARGV[i + 1]) end
end
return {{version, false}}
"""


class RedisLedger(Redis, Ledger):
    def reserve(self, account: Account, entry_id: str, request: ReservationRequest, limit: int) -> int | None:
        available: int | None = limit
        while available is not None:
            if (max_tokens := request.fit_max_tokens(available)) is None:
                return None
            amount = request.charge.compute_amount(max_tokens)
            value = b"%d %d %b" % (amount, max_tokens, msgspec.json.encode(request))
            arguments = entry_id, limit, -amount, value, account.key
            available = self._run_ledger_script(_RESERVE, account, *arguments)
        return max_tokens

    def settle(self, account: Account, entry_id: str, charge: int, model: str, counts: Counts) -> None:
        increments = (item for name, count in counts.items() for item in (f"count {name} {model}", count))
        self._run_ledger_script(_SETTLE, account, entry_id, "balance", -charge, *increments)

    @translate_decode_errors()
    def get_snapshot(self, account: Account) -> AccountSnapshot:
        fields = self._execute("HGETALL", self._build_key("ledger", *account))
        check_version(int(fields.pop(b"version", VERSION)))
        snapshot = AccountSnapshot(-int(fields.pop(b"balance", 0)))
        for field, stored in fields.items():
            kind, name, *model = field.decode().split(" ", 2)
            if kind == "count":
                snapshot.add_counts(model[0], {name: int(stored)})
            else:
                _, max_tokens, encoded = stored.split(b" ", 2)
                request = msgspec.json.decode(encoded, type=ReservationRequest)
                snapshot.reservations[name] = Reservation(request, int(max_tokens))
        return snapshot

    def list_account_keys(self, period_key: str) -> list[str]:
        return [key.decode() for key in self._execute("SMEMBERS", self._build_key("ledger", period_key))]

    @translate_decode_errors()
    def _run_ledger_script(self, script: str, account: Account, *arguments: object) -> int | None:
        keys = self._build_key("ledger", *account), self._build_key("ledger", account.period_key)
        version, available = self._execute("EVAL", script, len(keys), *keys, VERSION, *arguments)
        check_version(int(version))
        return int(available) if available else None
