/** The server's routes, and the snapshot that they give. A figure that is not known is null. */

import { URLExt } from '@jupyterlab/coreutils';
import { ServerConnection } from '@jupyterlab/services';

export interface Job {
  id: number;
  label: string;
  state: 'running' | 'finished' | 'failed' | 'stopped' | 'cancelled';
  done: number;
  failed: number;
  total: number | null;
  items_per_s: number | null;
  seconds: number;
  seconds_left: number | null;
  failures: { index: number; item: string; error: string; traceback?: string }[];
  in_flight: number | null;
  retries: number;
  kept: number;
  pause_seconds: number | null;
  /** The job inside the loop that the row shows. */
  inner: { done: number; total: number | null } | null;
  /** The end of a background cell's output. */
  output: string | null;
  stalled_calls: { index: number; item: string; seconds: number; stack: string[] }[];
}

export interface Holding {
  uuid: string | null;
  memory_bytes: number | null;
  source: 'nvml' | 'torch';
}

/** The share of a training step's time that each part takes. */
export type Step = Record<'loading' | 'forward' | 'backward' | 'optimizer', number>;

export interface Worker {
  id: string;
  pid: number | null;
  role: 'kernel' | 'pool' | 'loader' | 'rank' | 'background';
  index: number | null;
  pool: number | null;
  host: string | null;
  loader: string | null;
  state: 'starting' | 'idle' | 'busy' | 'paused' | 'stalled' | 'dead';
  ended: string | null;
  item: string | null;
  item_index: number | null;
  item_seconds: number | null;
  done: number | null;
  cpu_percent: number | null;
  memory_bytes: number | null;
  gpus: Holding[];
  loaders: Pick<Loader, 'name' | 'samples_per_s' | 'verdict'>[];
  /** It is a rank that waits for the others. */
  waits: boolean;
}

export interface Gpu {
  uuid: string;
  index: number;
  name: string;
  host: string | null;
  used_bytes: number | null;
  total_bytes: number | null;
  utilization: number | null;
  others: { pid: number; name: string | null; notebook: string | null; memory_bytes: number | null }[];
}

export interface Loader {
  id: string;
  name: string;
  kind: 'torch' | 'fastai';
  ours: boolean;
  running: boolean;
  workers: number;
  samples: number;
  samples_per_s: number | null;
  wait_share: number | null;
  ready: number | null;
  capacity: number | null;
  verdict: 'loader-bound' | 'model-bound' | 'balanced' | 'stalled' | null;
  advice: string | null;
  error: string | null;
  step: Step | null;
  stack: string[];
}

export interface Point {
  time: number;
  samples_per_s: Record<string, number>;
  items_per_s: number | null;
  memory_bytes: number | null;
  gpu_memory_bytes: number | null;
}

export interface SlowCell {
  name: string;
  start: string;
  seconds: number;
  share: number;
  saved_seconds: number;
  cause: string;
  cure: string;
}

/** What the kernel attaches to each output that it replaces again and again. */
export interface DisplayFacts {
  display: string;
  version: number;
  /** What to tell the user when a background cell has ended. */
  notice?: string;
  failed?: boolean;
}

export interface Display {
  cell: string | null;
  data: Record<string, string>;
  facts: DisplayFacts;
}

export interface Snapshot {
  jobs: Job[];
  workers: Worker[];
  gpus: Gpu[];
  loaders: Loader[];
  findings: { kind: string; text: string; key: string; worker: string }[];
  history: Point[];
  memory: { used_bytes: number; limit_bytes: number } | null;
  notebook: { is_on: boolean; cells: SlowCell[] } | null;
}

export type Action = 'cancel' | 'stack' | 'restart' | 'switch';

async function request<T>(settings: ServerConnection.ISettings, method: string, ...path: string[]): Promise<T> {
  const url = URLExt.join(settings.baseUrl, 'parallel-magics', 'kernels', ...path.map(encodeURIComponent));
  // An open sidebar must not keep an idle server from being culled.
  const response = await ServerConnection.makeRequest(`${url}?no_track_activity=1`, { method }, settings);
  if (response.ok) {
    return (await response.json()) as T;
  }
  if (response.status === 404 && !response.headers.get('content-type')?.includes('json')) {
    throw new Error('The server has not loaded parallel-magics. Restart JupyterLab, or use %monitor.');
  }
  throw await ServerConnection.ResponseError.create(response);
}

export function fetchSnapshot(settings: ServerConnection.ISettings, kernel: string): Promise<Snapshot> {
  return request(settings, 'GET', kernel);
}

export function fetchDisplays(settings: ServerConnection.ISettings, kernel: string): Promise<Display[]> {
  return request(settings, 'GET', kernel, 'displays');
}

/** Returns the lines of a stack. */
export async function act(
  settings: ServerConnection.ISettings,
  kernel: string,
  action: Action,
  target: string
): Promise<string[]> {
  return (await request<{ lines: string[] }>(settings, 'POST', kernel, action, target)).lines;
}
