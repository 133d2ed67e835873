// The fields of admin API responses that the console reads. /api/openapi.json has the full schemas.

export type Child = Node | string | number | false | null | undefined | Child[];

/** An integer too large for a number is kept as a string of digits. */
type Amount = number | string;

export interface ViewContext {
  /** The URL path segment after the screen's name. */
  name: string;
  query: URLSearchParams;
  /** Aborted when the operator leaves the screen. */
  signal: AbortSignal;
}

export type View = (context: ViewContext) => Promise<Child>;

export type Column<T> = [heading: string, renderCell: (item: T) => Child, className?: string];

export interface Page<T> {
  items: T[];
  next: number | null;
}

export interface StoredEvent {
  seq: number;
  source: string;
  id: string;
  type: string | null;
  kind: string | null;
  object: string | null;
  version: string | null;
  time: string | null;
  received_at: string;
  state: string;
  reason: string | null;
  repeats: number;
  last_repeat_at: string | null;
  erased: boolean;
}

export interface EventTrace extends StoredEvent {
  deliveries: Delivery[];
  silent_routes: { route: string; why: string }[];
}

export interface Delivery {
  seq: number;
  id: string;
  event: number;
  route: string;
  destination: string;
  state: string;
  reason: string | null;
  reason_code: string | null;
  key: string | null;
  delta: Amount | null;
  total: Amount | null;
  replay_of: number | null;
  attempts: number;
  unknown_outcomes: number;
  created_at: string;
  changed_at: string;
  next_attempt_at: string | null;
}

export interface Attempt {
  at_ms: number;
  took_ms: number;
  status?: number;
  detail?: string;
  unknown?: boolean;
}

export interface Timeline {
  source: string;
  kind: string | null;
  id: string;
  version: string | null;
  newest_event: number | null;
  balances: { scope: string; total: Amount }[];
  events: EventTrace[];
  cut: boolean;
}

export interface SearchResults {
  objects: Timeline[];
  events: EventTrace[];
  deliveries: Delivery[];
  remembered_in: string[];
}

export interface Destination {
  name: string;
  type: string;
  state: string;
  paused: string | null;
  database_behind: boolean;
  held: string | null;
  pending: number;
  dead: number;
  in_doubt: number;
  delivered: number;
}

export interface Source {
  name: string;
  routes: string[];
}

export interface Alert {
  type: string;
  subject: string;
  message: string;
}

export interface HistoryBucket {
  at: string;
  accepted: number;
  duplicate: number;
  stale: number;
  rejected: number;
  answers: number;
  answer_micros: number;
  slowest_micros: number;
  pending: number;
}

export interface Rollout {
  source: string;
  deposits: number;
  under_review: number;
  under_review_percent: string | null;
  matching_days: number;
  verdict: string;
  reason: string;
}

export interface BulkProgress {
  matched: number;
  done: number;
  refused: number;
  refusals: string[];
  notes: string[];
  next: string | null;
  start: string;
}

export interface Rejection {
  source: string;
  status: number;
  reason: string;
  cause: string;
  count: number;
  last_at: string;
}

export interface Call {
  seq: number;
  source: string;
  path: string;
  reference: string | null;
  state: string;
  order: string | null;
  attempts: number;
  detail: string | null;
  created_at: string;
}

export interface AuditEntry {
  at: string;
  actor: string;
  action: string;
  detail: string;
}

export interface ExpressionResult {
  event: StoredEvent;
  value: string | null;
  error: string | null;
}
