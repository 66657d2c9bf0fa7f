channels:
  - conda-forge
dependencies:
  - python=3.12
  - pip
  - jupyterlab>=4
  - ipykernel>=7.1
  # The package's own
  - dill
  - ipywidgets
  - multiprocess
  - nvidia-ml-py
  - plotly
  - psutil
  - threadpoolctl
  # The tutorials'
  - distributed
  - fastai
  - h5py
  - pandas
  - pytorch-cpu
  - scikit-learn
  - torchvision=*=cpu*
