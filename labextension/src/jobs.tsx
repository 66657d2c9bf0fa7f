import { stopIcon, UseSignal } from '@jupyterlab/ui-components';
import React from 'react';

import { Job } from './api';
import * as format from './format';
import { MonitorModel } from './model';
import { Bar, IconButton, Prose, Section } from './parts';

function Counts({ job, model }: { job: Job; model: MonitorModel }): JSX.Element {
  const running = job.state === 'running';
  const done = model.doneOf(job);
  const figures = done || job.total !== null ? [format.progress(done, job.total)] : [];
  if (job.kept > 0) {
    figures.push(`${format.count(job.kept)} kept`);
  }
  if (running && job.items_per_s !== null) {
    figures.push(format.rate(job.items_per_s));
  }
  // The count may be newer than the job's other figures.
  const passed = job.items_per_s ? (done - job.done) / job.items_per_s : 0;
  const left = job.seconds_left === null ? null : Math.max(0, job.seconds_left - passed);
  figures.push(left === null ? format.duration(job.seconds) : `${format.duration(left)} left`);
  return (
    <>
      {running && !!job.total && (
        <Bar label={job.label} parts={{ done: done / job.total, failed: job.failed / job.total }} />
      )}
      <div className="pm-quiet">{figures.join(' · ')}</div>
    </>
  );
}

function JobRow({ job, model }: { job: Job; model: MonitorModel }): JSX.Element {
  const running = job.state === 'running';
  const waits = [
    running && job.inner && `inner loop ${format.progress(job.inner.done, job.inner.total)}`,
    job.in_flight !== null && `${format.count(job.in_flight)} in flight`,
    job.retries > 0 && `${format.count(job.retries)} ${job.retries === 1 ? 'retry' : 'retries'}`,
    job.pause_seconds !== null && `paused for ${format.duration(job.pause_seconds)}`
  ].filter(Boolean);
  return (
    <li className="pm-job" data-state={job.state}>
      <div className="pm-line">
        <span className="pm-name" title={job.label}>
          {job.label}
        </span>
        {running && !model.cancelled.has(`${job.id}`) ? (
          <IconButton
            icon={stopIcon}
            label={`Cancel ${job.label}`}
            onClick={() => void model.act('cancel', `${job.id}`)}
          />
        ) : (
          <span className="pm-state">{running ? 'cancelling' : job.state}</span>
        )}
      </div>
      <UseSignal signal={model.progressed}>{() => <Counts job={job} model={model} />}</UseSignal>
      {waits.length > 0 && <div className="pm-quiet pm-waits">{waits.join(' · ')}</div>}
      {job.output && <pre className="pm-output">{job.output}</pre>}
      {job.stalled_calls.slice(0, 1).map(({ index, item, seconds, stack }) => (
        <div className="pm-stack" key={index}>
          <p className="pm-quiet">{`#${index}: ${item}, for ${format.duration(seconds)}`}</p>
          {stack.map((line, n) => (
            <p key={n}>
              <Prose text={line} />
            </p>
          ))}
        </div>
      ))}
      {job.failed > 0 && (
        <details className="pm-failures">
          <summary>{format.count(job.failed)} failed</summary>
          {job.failures.map(({ index, item, error, traceback }) => (
            <details key={index} className="pm-failure">
              <summary>{error.includes(`item ${index} (`) ? error : `item ${index} (${item}): ${error}`}</summary>
              <pre>{traceback ?? error}</pre>
            </details>
          ))}
          {job.failed > job.failures.length && <p>The others are in pm.last_job().failures, or in their futures.</p>}
        </details>
      )}
    </li>
  );
}

export function Jobs({ jobs, model }: { jobs: Job[]; model: MonitorModel }): JSX.Element {
  const running = jobs.filter(job => job.state === 'running').length;
  return (
    <Section title="Jobs" aside={running ? `${running} running` : undefined}>
      <ul>
        {jobs.slice(0, Math.max(3, running + 1)).map(job => (
          <JobRow key={job.id} job={job} model={model} />
        ))}
      </ul>
    </Section>
  );
}
