import React from 'react';

import { Loader, Point, Snapshot, Step } from './api';
import { Chart } from './charts';
import * as format from './format';
import { MonitorModel } from './model';
import { Bar, Prose } from './parts';
import { Heads, WorkerRow } from './workers';

function Fill({ loader }: { loader: Loader }): JSX.Element {
  const { name, ready, capacity, running, workers } = loader;
  if (ready === null || !capacity) {
    return <div className="pm-quiet">{workers ? '' : 'No workers'}</div>;
  }
  return (
    <>
      <div className="pm-line">
        <span className="pm-name">{running ? 'Batches ready' : 'Usually ready'}</span>
        {ready} of {capacity}
      </div>
      <Bar label={`Ready batches of ${name}`} parts={{ done: ready / capacity }} />
    </>
  );
}

function StepShares({ name, step }: { name: string; step: Step }): JSX.Element {
  return (
    <div className="pm-step">
      <div className="pm-line">A training step</div>
      <Bar label={`A training step with ${name}`} parts={step} />
      <div className="pm-quiet">
        {Object.entries(step).map(([part, share]) => (
          <span key={part} className="pm-part">
            <i className="pm-dot" data-kind={part} />
            {part} {format.percent(100 * share)}
          </span>
        ))}
      </div>
    </div>
  );
}

export function LoaderSection(props: {
  loader: Loader;
  snapshot: Snapshot;
  model: MonitorModel;
  theme: string;
}): JSX.Element {
  const { loader, snapshot, model, theme } = props;
  const { id, name, verdict, advice, stack, samples_per_s: rate } = loader;
  const workers = snapshot.workers.filter(worker => worker.loader === id);
  const figure = { read: (point: Point) => point.samples_per_s[id] ?? null, unit: '/s' as const };
  const caption = rate === null ? '' : format.rate(rate);
  return (
    <section className="pm-section pm-loader" aria-label={`Loader ${name}`} data-verdict={verdict}>
      <h3>
        <code title={name}>{name}</code>
        <span>{loader.ours ? 'pm.loader' : `${loader.kind} loader`}</span>
      </h3>
      <div className="pm-body">
        <div className="pm-line">
          <b className="pm-verdict">
            <i className="pm-dot" />
            {verdict ?? (loader.error ? 'failed' : 'starting')}
          </b>
          <span className="pm-quiet pm-name">
            {format.shortCount(loader.samples)} samples{loader.running ? '' : ', ended'}
          </span>
        </div>
        {advice && verdict !== 'stalled' && (
          <p>
            <Prose text={advice} />
          </p>
        )}
        {stack.length > 0 && (
          <div className="pm-stack">
            {stack.map((line, n) => (
              <p key={n}>
                <Prose text={line} />
              </p>
            ))}
          </div>
        )}
        <Fill loader={loader} />
        {loader.step && <StepShares name={name} step={loader.step} />}
      </div>
      {snapshot.history.filter(point => figure.read(point) !== null).length > 1 ? (
        <Chart title="Samples" history={snapshot.history} figure={figure} theme={theme} caption={caption} />
      ) : (
        <div className="pm-body pm-line">
          <span className="pm-name">Samples</span>
          {caption}
        </div>
      )}
      {workers.length > 0 && (
        <div className="pm-scroller">
          <Heads done="Batches" />
          <ul>
            {workers.map(worker => (
              <WorkerRow key={worker.id} worker={worker} gpus={snapshot.gpus} model={model} />
            ))}
          </ul>
        </div>
      )}
    </section>
  );
}
