import { LabIcon, VDomRenderer } from '@jupyterlab/ui-components';
import React from 'react';

import * as format from './format';
import { MonitorModel } from './model';

/** The status bar's item: the running job's progress, and a way to the panel. */
export class StatusItem extends VDomRenderer<MonitorModel> {
  constructor(
    model: MonitorModel,
    private readonly _icon: LabIcon,
    private readonly _open: () => void
  ) {
    super(model);
    this.addClass('jp-mod-highlighted');
    model.progressed.connect(() => this.update());
  }

  protected render(): JSX.Element {
    const { snapshot, announced, visible } = this.model;
    const polled = snapshot?.jobs.find(job => job.state === 'running');
    const job = visible ? polled && { ...polled, done: this.model.doneOf(polled) } : announced?.running && announced;
    const Icon = this._icon.react;
    return (
      <button className="pm-status" title="Show the Parallel sidebar" onClick={this._open}>
        <Icon tag="span" />
        {job ? format.progress(job.done, job.total) : 'Parallel'}
      </button>
    );
  }
}
