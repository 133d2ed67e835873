-- A running node of format 1 reads this sequence in each write transaction, so it can no longer write.
/* postgres */ ALTER SEQUENCE last_seq RENAME TO seq_counter;

-- Typed codes replace the sentences that format 1 took decisions from.
ALTER TABLE events ADD COLUMN reason_code TEXT;
UPDATE events SET reason_code = 'possible_replay' WHERE outcome = 'quarantined' AND reason LIKE 'it may be a replay%';
CREATE INDEX events_unresolved ON events (source, seq) WHERE outcome = 'quarantined' AND erased = 0;

ALTER TABLE owed ADD COLUMN reason_code TEXT;
ALTER TABLE owed ADD COLUMN is_dry_run INTEGER NOT NULL DEFAULT 0;
UPDATE owed SET history = replace(history, '"detail":"its batch was refused,', '"code":"batch_rejected","detail":"its batch was refused,')
    WHERE history LIKE '%"detail":"its batch was refused,%';
UPDATE owed SET history = replace(history,
        '"detail":"Meta may have it already (unknown outcomes: ' || unknown_outcomes || ')',
        '"code":{"resend_held":' || unknown_outcomes || '},"detail":"Meta may have it already (unknown outcomes: ' || unknown_outcomes || ')')
    WHERE history LIKE '%"detail":"Meta may have it already (unknown outcomes: %';
-- Format 1 did not count these responses as unknown outcomes.
UPDATE owed SET unknown_outcomes = 1 WHERE unknown_outcomes = 0
    AND (history LIKE '%"status":500%' OR history LIKE '%"status":502%' OR history LIKE '%"status":504%');

ALTER TABLE ended ADD COLUMN reason_code TEXT;
ALTER TABLE ended ADD COLUMN is_dry_run INTEGER NOT NULL DEFAULT 0;
UPDATE ended SET reason_code = CASE reason
        WHEN 'applied by hand' THEN 'applied_by_hand'
        WHEN 'dry run: nothing was sent' THEN 'dry_run'
        ELSE 'not_applied' END
    WHERE state = 'discarded' AND reason IN ('applied by hand', 'discarded by an operator, and taken out of its balance')
        OR state = 'delivered' AND reason = 'dry run: nothing was sent';
CREATE INDEX ended_applied_by_hand ON ended (seq) WHERE reason_code = 'applied_by_hand';

-- The gateway's response to a rejected call, from `HTTP <status> <code>[, request_id <id>]`.
ALTER TABLE calls ADD COLUMN rejection_status INTEGER;
ALTER TABLE calls ADD COLUMN rejection_code TEXT;
UPDATE calls SET rejection_status = CAST(substr(detail, 6, 3) AS INTEGER), rejection_code = substr(detail, 10)
    WHERE state = 'refused' AND detail LIKE 'HTTP ___ %';
/* sqlite */ UPDATE calls SET rejection_code = substr(rejection_code, 1, instr(rejection_code, ', request_id ') - 1)
/* postgres */ UPDATE calls SET rejection_code = split_part(rejection_code, ', request_id ', 1)
    WHERE rejection_code LIKE '%, request_id %';
