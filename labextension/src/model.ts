/** Follows one session's kernel, and polls the server only while somebody looks. */

import { ISessionContext } from '@jupyterlab/apputils';
import { KernelMessage, ServerConnection } from '@jupyterlab/services';
import { VDomModel } from '@jupyterlab/ui-components';
import { Poll } from '@lumino/polling';

import { act, Action, fetchSnapshot, Job, Snapshot } from './api';

const REFUSAL_MS = 4000;

export interface Progress {
  job?: number;
  running: boolean;
  done: number;
  total: number | null;
}

export interface Stack {
  lines: string[];
  taken: Date;
}

export class MonitorModel extends VDomModel {
  snapshot: Snapshot | null = null;
  /** Why there is no snapshot. */
  trouble: string | null = null;
  /** Why the last action failed. */
  refusal: string | null = null;
  /** The stacks that are open, by worker; null while one is on its way. */
  readonly stacks = new Map<string, Stack | null>();
  /** The jobs that have been told to stop. A stuck kernel may take long to do so. */
  readonly cancelled = new Set<string>();
  /** From the progress bar's own messages, so the status bar needs no polling. */
  announced: Progress | null = null;
  /** Only the counts follow it, so that the whole panel is not drawn five times a second. */
  readonly progressed = new VDomModel().stateChanged;
  session: ISessionContext | null = null;

  private _visible = false;
  private _ranCell = false;
  private _epoch = 0;
  private _refusedAt = 0;
  private _seconds: number | null = null;
  private readonly _poll = new Poll({
    auto: false,
    factory: () => this._refresh(),
    frequency: { interval: 2000, backoff: false },
    standby: () => (this._visible ? 'when-hidden' : true)
  });

  constructor(private readonly _settings: ServerConnection.ISettings) {
    super();
  }

  get kernel(): string | null {
    return this.session?.session?.kernel?.id ?? null;
  }

  get visible(): boolean {
    return this._visible;
  }

  set visible(visible: boolean) {
    this._visible = visible;
    void (visible ? this._poll.start().then(() => this._poll.refresh()) : this._poll.stop());
    this.stateChanged.emit();
  }

  /** Null leaves it to us: updates come less often in a long job, and with many workers, which make each cost more. */
  set seconds(seconds: number | null) {
    this._seconds = seconds;
    this._pace();
    this._soon();
  }

  private _pace(): void {
    const running = this.snapshot?.jobs.filter(job => job.state === 'running') ?? [];
    const long = running.length > 0 && running.every(job => job.seconds > 6);
    const seconds = this._seconds ?? Math.max(long ? 3 : 2, (this.snapshot?.workers.length ?? 0) / 6);
    this._poll.frequency = { interval: 1000 * Math.min(60, seconds), max: 60_000, backoff: false };
  }

  follow(session: ISessionContext | null): void {
    if (session === this.session) {
      return;
    }
    this.session?.kernelChanged.disconnect(this._reset);
    this.session?.statusChanged.disconnect(this._onStatus);
    this.session?.iopubMessage.disconnect(this._onMessage);
    this.session = session;
    session?.kernelChanged.connect(this._reset);
    session?.statusChanged.connect(this._onStatus);
    session?.iopubMessage.connect(this._onMessage);
    this._reset();
  }

  async cancelAll(): Promise<void> {
    await this._refresh();
    const running = this.snapshot?.jobs.filter(job => job.state === 'running') ?? [];
    await Promise.all(running.map(job => this.act('cancel', String(job.id))));
  }

  async turnSwitch(isOn: boolean): Promise<void> {
    if (this.snapshot?.notebook) {
      this.snapshot.notebook.is_on = isOn;
      this.stateChanged.emit();
    }
    await this.act('switch', isOn ? 'on' : 'off');
  }

  /** The count of a running job. The cell's own bar may be ahead of the last poll. */
  doneOf(job: Job): number {
    const { announced } = this;
    const isSame = job.state === 'running' && announced?.job === job.id && announced.total === job.total;
    return isSame ? Math.max(job.done, announced.done) : job.done;
  }

  async showStack(worker: string): Promise<void> {
    this.stacks.set(worker, null);
    this.stateChanged.emit();
    const lines = await this.act('stack', worker);
    if (lines && this.stacks.has(worker)) {
      this.stacks.set(worker, { lines, taken: new Date() });
    } else {
      this.stacks.delete(worker);
    }
    this.stateChanged.emit();
  }

  hideStack(worker: string): void {
    this.stacks.delete(worker);
    this.stateChanged.emit();
  }

  async act(action: Action, target: string): Promise<string[] | null> {
    this.refusal = null;
    if (action === 'cancel') {
      this.cancelled.add(target);
      this.stateChanged.emit();
    }
    try {
      return this.kernel ? await act(this._settings, this.kernel, action, target) : null;
    } catch (error) {
      this.refusal = (error as Error).message;
      this._refusedAt = performance.now();
      this.cancelled.delete(target);
      return null;
    } finally {
      this._soon();
    }
  }

  private _soon(): void {
    if (this._visible) {
      void this._poll.refresh();
    }
  }

  private readonly _reset = (): void => {
    this._epoch++;
    this.snapshot = this.trouble = this.refusal = this.announced = null;
    this.stacks.clear();
    this.cancelled.clear();
    this.stateChanged.emit();
    this._soon();
  };

  private readonly _onStatus = (_: unknown, status: string): void => {
    if (['restarting', 'autorestarting', 'dead'].includes(status)) {
      this._reset();
    } else if (status === 'idle' && (this._ranCell || this.snapshot?.workers[0]?.state !== 'idle')) {
      this._ranCell = false;
      this._soon();
    }
  };

  private readonly _onMessage = (_: unknown, message: KernelMessage.IMessage): void => {
    if (message.header.msg_type === 'execute_input') {
      this._ranCell = true;
      this.stacks.clear(); // they are about an earlier cell
    }
    const { metadata } = message.content as { metadata?: { parallel_magics?: Progress } };
    if (metadata?.parallel_magics?.job !== undefined) {
      if (metadata.parallel_magics.running !== this.announced?.running) {
        this._soon();
      }
      this.announced = metadata.parallel_magics;
      (this._visible ? this.progressed : this.stateChanged).emit();
    }
  };

  /** An answer about a kernel that we have since left is dropped. */
  private async _refresh(): Promise<void> {
    const { kernel, _epoch: epoch } = this;
    let snapshot: Snapshot | null = null;
    let trouble: string | null = null;
    try {
      snapshot = kernel ? await fetchSnapshot(this._settings, kernel) : null;
    } catch (error) {
      trouble =
        error instanceof ServerConnection.NetworkError ? 'The server does not answer.' : (error as Error).message;
    }
    if (epoch === this._epoch) {
      this.snapshot = snapshot;
      this.trouble = trouble;
      this.refusal = performance.now() - this._refusedAt < REFUSAL_MS ? this.refusal : null;
      for (const job of snapshot?.jobs.filter(each => each.state !== 'running') ?? []) {
        this.cancelled.delete(String(job.id)); // its cell may go on to another loop
      }
      this._pace();
      this.stateChanged.emit();
    }
  }
}
