<?php

declare(strict_types=1);

/**
 * For the type checker: what the shop reads of its rows and of the gateway's answers.
 *
 * @type Topup = array{
 *     reference: string, status: string, version: int, pending_request: ?string,
 *     deposit_id: ?string, ordered_minor: int, credited_user_at: ?string,
 * }
 * @type Withdrawal = array{
 *     reference: string, status: string, version: int, pending_request: ?string,
 *     withdrawal_id: ?string, amount_minor: int, filled_minor: int, refunded_minor: int,
 * }
 * @type Fill = array{amount_minor: int, settled_at: string}
 * @type Sender = array{sender_id: string, bank_code: string, account_masked: string}
 * @type Deposit = array{
 *     status: string, version: int, is_terminal: bool, amount_received_minor: ?int,
 *     legs?: list<array{amount_minor?: int, qr_payload: string}>,
 *     expires_at: ?string, late_slip_accepted_until?: ?string, cancel_reason_code?: string,
 *     liquidity?: array{suggested_amounts_minor?: list<int>},
 *     overpayment?: array{amount_minor: int, claim_id: string},
 * }
 */
interface Shape
{
}
