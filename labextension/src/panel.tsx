import { VDomRenderer } from '@jupyterlab/ui-components';
import { Message } from '@lumino/messaging';
import React from 'react';

import { Gpu, Snapshot } from './api';
import { Charts } from './charts';
import * as format from './format';
import { Jobs } from './jobs';
import { LoaderSection } from './loaders';
import { MonitorModel } from './model';
import { Notebook } from './notebook';
import { Bar, Prose, Section } from './parts';
import { Workers } from './workers';

const MOST_FINDINGS = 2;
const NEARLY_FULL = 0.9;

function Welcome({ loaded, opening }: { loaded: boolean; opening?: string }): JSX.Element {
  return (
    <div className="pm-welcome">
      <p>{opening ?? 'No parallel work yet.'}</p>
      {!loaded && (
        <>
          <p>Load the extension:</p>
          <pre>%load_ext parallel_magics</pre>
        </>
      )}
      <p>{loaded ? 'Begin' : 'Then begin'} the cell of a slow loop with:</p>
      <pre>
        <b>%%parallel</b>
        {'\nfor path in files:\n    out.append(f(path))'}
      </pre>
      {!loaded && (
        <p>
          For a kernel on another machine, use <code>%monitor</code>.
        </p>
      )}
    </div>
  );
}

function Device({ gpu }: { gpu: Gpu }): JSX.Element {
  const busy = gpu.utilization === null ? '' : ` · ${format.percent(gpu.utilization)} busy`;
  return (
    <li className="pm-gpu">
      <div className="pm-line">
        <span className="pm-name" title={gpu.uuid}>
          GPU {gpu.index}
          {gpu.host && ` on ${gpu.host}`} <span className="pm-quiet">{gpu.name}</span>
        </span>
      </div>
      {gpu.used_bytes !== null && !!gpu.total_bytes && (
        <Bar label={`Memory of GPU ${gpu.index}`} parts={{ done: gpu.used_bytes / gpu.total_bytes }} />
      )}
      <div className="pm-quiet">
        {format.size(gpu.used_bytes)} of {format.size(gpu.total_bytes)}
        {busy}
      </div>
      {gpu.others.map(({ pid, name, notebook, memory_bytes: memory }) => (
        <div key={pid} className="pm-line pm-quiet pm-other">
          <span className="pm-name" title={`Process ${pid}`}>
            {notebook ?? `${name ?? 'Another process'} (pid ${pid})`}
          </span>
          {format.size(memory)}
        </div>
      ))}
    </li>
  );
}

function Memory({ used_bytes: used, limit_bytes: limit }: NonNullable<Snapshot['memory']>): JSX.Element {
  return (
    <Section title="Memory" aside={`${format.size(used)} of ${format.size(limit)}`}>
      <div className="pm-body">
        <Bar label="Memory in use" parts={{ [used > NEARLY_FULL * limit ? 'failed' : 'done']: used / limit }} />
      </div>
    </Section>
  );
}

function Figures({ snapshot, model, theme }: { snapshot: Snapshot; model: MonitorModel; theme: string }): JSX.Element {
  const { jobs, workers, gpus, loaders, history } = snapshot;
  const others = workers.filter(worker => !loaders.some(loader => loader.id === worker.loader));
  const stalled = snapshot.findings.filter(({ kind }) => kind === 'stalled').map(({ worker }) => worker);
  const findings = snapshot.findings.filter(({ kind, worker }) => kind !== 'straggler' || !stalled.includes(worker));
  if (!workers.length) {
    return <Welcome loaded={false} />;
  }
  return (
    <>
      <div className="pm-findings" role="region" aria-label="Findings">
        {findings.slice(0, MOST_FINDINGS).map(({ key, kind, text }) => (
          <p key={key} className="pm-finding" data-kind={kind}>
            <Prose text={text} />
          </p>
        ))}
        {findings.length > MOST_FINDINGS && (
          <details className="pm-finding">
            <summary>{findings.length - MOST_FINDINGS} more</summary>
            {findings.slice(MOST_FINDINGS).map(({ key, text }) => (
              <p key={key}>
                <Prose text={text} />
              </p>
            ))}
          </details>
        )}
      </div>
      {jobs.length ? <Jobs jobs={jobs} model={model} /> : !loaders.length && <Welcome loaded={true} />}
      {snapshot.notebook && <Notebook notebook={snapshot.notebook} model={model} />}
      {loaders.map(loader => (
        <LoaderSection key={loader.id} loader={loader} snapshot={snapshot} model={model} theme={theme} />
      ))}
      <Workers workers={others} gpus={gpus} model={model} />
      {snapshot.memory && <Memory {...snapshot.memory} />}
      {gpus.length > 0 && (
        <Section title="GPUs">
          <ul>
            {gpus.map(gpu => (
              <Device key={gpu.uuid} gpu={gpu} />
            ))}
          </ul>
        </Section>
      )}
      <Charts
        history={history}
        theme={theme}
        running={jobs.some(job => job.state === 'running') || loaders.some(loader => loader.running)}
      />
      {!gpus.length && !workers.some(worker => worker.gpus.length) && <p className="pm-remark">No GPU found.</p>}
    </>
  );
}

export class Panel extends VDomRenderer<MonitorModel> {
  /** The charts cannot follow the theme's variables by themselves. */
  theme = '';

  protected render(): JSX.Element {
    const { model } = this;
    const { snapshot, session, trouble, refusal } = model;
    return (
      <>
        <h2 className="pm-title" title={session?.path}>
          Parallel<span>{session?.name}</span>
        </h2>
        {(trouble ?? refusal) && (
          <p className="pm-finding" role="alert">
            {trouble ?? refusal}
          </p>
        )}
        {snapshot && <Figures snapshot={snapshot} model={model} theme={this.theme} />}
        {!model.kernel && <Welcome loaded={false} opening="Open a notebook or console, with a kernel." />}
      </>
    );
  }

  protected onActivateRequest(): void {
    this.node.focus();
  }

  protected onAfterAttach(message: Message): void {
    super.onAfterAttach(message);
    this.model.visible = this.isVisible;
  }

  protected onAfterShow(): void {
    this.model.visible = true;
  }

  protected onAfterHide(): void {
    this.model.visible = false;
  }

  protected onAfterDetach(): void {
    this.model.visible = false;
  }
}
