import { listIcon, refreshIcon } from '@jupyterlab/ui-components';
import React from 'react';

import { Gpu, Holding, Worker } from './api';
import * as format from './format';
import { MonitorModel, Stack } from './model';
import { IconButton, Prose, Section } from './parts';

const SOURCES = {
  nvml: "From NVIDIA's driver",
  torch: "torch's own figure, without its context: the driver cannot tell whose memory is whose"
};

const NAMES: Partial<Record<Worker['role'], string>> = { kernel: 'Kernel', background: 'Cell' };
const GROUPS: Partial<Record<Worker['role'], string>> = {
  loader: 'Of loaders',
  rank: 'Ranks',
  background: 'Background cells'
};

function Held({ holding, gpus }: { holding: Holding; gpus: Gpu[] }): JSX.Element {
  const index = gpus.find(gpu => gpu.uuid === holding.uuid)?.index;
  return (
    <span className="pm-held" title={SOURCES[holding.source]}>
      GPU{index === undefined ? '' : ` ${index}`} <b>{format.size(holding.memory_bytes)}</b> {holding.source}
    </span>
  );
}

function StackView({ stack }: { stack: Stack | null }): JSX.Element {
  return (
    <div className="pm-stack" role="status">
      <p className="pm-quiet">{stack ? `As it was at ${stack.taken.toLocaleTimeString()}` : 'Asking…'}</p>
      {stack?.lines.length === 0 && <p>None of your code was running.</p>}
      {stack?.lines.map((line, n) => (
        <p key={n}>
          <Prose text={line} />
        </p>
      ))}
    </div>
  );
}

function activity(worker: Worker, shorten = (item: string) => item): string {
  if (worker.state === 'dead') {
    return worker.ended && worker.ended !== '?' ? worker.ended : '';
  }
  if (worker.role === 'rank' || worker.role === 'background') {
    return worker.waits ? 'waits for other ranks' : '';
  }
  if (worker.role === 'loader' && worker.item_index !== null) {
    return worker.item ?? 'a batch';
  }
  return worker.item_index === null
    ? ''
    : `#${worker.item_index}${worker.item === null ? '' : `: ${shorten(worker.item)}`}`;
}

export function WorkerRow({ worker, gpus, model }: { worker: Worker; gpus: Gpu[]; model: MonitorModel }): JSX.Element {
  const kernel = worker.role === 'kernel';
  const title = NAMES[worker.role] ?? `${worker.role === 'rank' ? 'Rank' : 'Worker'} ${worker.index}`;
  const name = kernel ? 'the kernel' : title.toLowerCase();
  const stack = model.stacks.get(worker.id);
  const alive = worker.state !== 'dead' && worker.pid !== null;
  const toggle = () => (stack === undefined ? void model.showStack(worker.id) : model.hideStack(worker.id));
  return (
    <li className="pm-worker" data-state={worker.state} data-role={worker.role} data-pid={worker.pid}>
      <div className="pm-columns">
        <span className="pm-name" title={`Process ${worker.pid ?? 'not started'}`}>
          <i className="pm-dot" />
          {title}
        </span>
        <span>{['pool', 'loader'].includes(worker.role) ? format.shortCount(worker.done) : ''}</span>
        <span>{format.percent(worker.cpu_percent)}</span>
        <span>{format.size(worker.memory_bytes)}</span>
      </div>
      <div className="pm-line pm-quiet">
        <span className="pm-state">
          {worker.state}
          {worker.item_seconds !== null && ` ${format.duration(worker.item_seconds)}`}
        </span>
        <span className="pm-item" title={activity(worker)}>
          {activity(worker, format.shortItem)}
        </span>
        {alive && worker.role === 'pool' && (
          <IconButton
            icon={refreshIcon}
            label={`Restart ${name}`}
            onClick={() => void model.act('restart', worker.id)}
          />
        )}
        {alive && (
          <IconButton
            icon={listIcon}
            label={`Show the stack of ${name}`}
            pressed={stack !== undefined}
            onClick={toggle}
          />
        )}
      </div>
      {worker.loaders.map(({ name: loader, samples_per_s: rate, verdict }) => (
        <div key={loader} className="pm-quiet pm-loading">
          <code>{loader}</code> {rate === null ? '' : `${format.rate(rate)} · `}
          {verdict ?? 'starting'}
        </div>
      ))}
      {worker.gpus.length > 0 && (
        <div className="pm-quiet pm-holdings">
          {worker.gpus.map((holding, n) => (
            <Held key={n} holding={holding} gpus={gpus} />
          ))}
        </div>
      )}
      {stack !== undefined && <StackView stack={stack} />}
    </li>
  );
}

export function Heads({ done }: { done: string }): JSX.Element {
  return (
    <div className="pm-columns pm-heads">
      <span />
      <span>{done}</span>
      <span>CPU</span>
      <span>Memory</span>
    </div>
  );
}

export function Workers(props: { workers: Worker[]; gpus: Gpu[]; model: MonitorModel }): JSX.Element {
  const { workers, gpus, model } = props;
  const pooled = workers.filter(worker => worker.role !== 'kernel' && worker.state !== 'dead');
  const busy = pooled.filter(worker => ['busy', 'stalled'].includes(worker.state)).length;
  const group = (worker: Worker) => `${worker.role} ${worker.pool} ${worker.host}`;
  const firsts = workers.filter((worker, n) => workers.findIndex(other => group(other) === group(worker)) === n);
  const title = (worker: Worker, n: number) =>
    worker.host ?? GROUPS[worker.role] ?? (n > 1 ? 'Another pool' : undefined);
  return (
    <Section title="Workers" aside={pooled.length ? `${busy} of ${pooled.length} busy` : undefined}>
      {pooled.length > 8 && (
        <div className="pm-overview" aria-hidden="true">
          {pooled.map(worker => (
            <i key={worker.id} data-state={worker.state} title={`Worker ${worker.index}: ${worker.state}`} />
          ))}
        </div>
      )}
      <div className="pm-scroller">
        <Heads done="Done" />
        {firsts.map((first, n) => (
          <ul key={group(first)} data-title={title(first, n)}>
            {workers
              .filter(worker => group(worker) === group(first))
              .sort((a, b) => Number(a.state === 'dead') - Number(b.state === 'dead'))
              .map(worker => (
                <WorkerRow key={worker.id} worker={worker} gpus={gpus} model={model} />
              ))}
          </ul>
        ))}
      </div>
    </Section>
  );
}
