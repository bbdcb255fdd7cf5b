@echo off
rem "run serve" and "run test", for Windows. They need only Python 3.11 or later.
setlocal
cd /d "%~dp0"
set "python=.venv\Scripts\python.exe"
set "wanted=."
if /i "%~1"=="test" set "wanted=.[dev]"
if /i not "%~1"=="test" if /i not "%~1"=="serve" goto usage
if not exist %python% py -3 -m venv .venv 2>nul
if not exist %python% python -m venv .venv
if not exist %python% goto missing
copy /y /b pyproject.toml+constraints.txt .venv\wanted >nul
fc /b .venv\wanted .venv\installed-%1 >nul 2>nul
if not errorlevel 1 goto %1
echo Installing infermux into .venv ...
%python% -m pip install --quiet --disable-pip-version-check --no-compile --constraint constraints.txt --only-binary :all: --editable "%wanted%"
if errorlevel 1 exit /b 1
copy /y .venv\wanted .venv\installed-%1 >nul
goto %1

:serve
%python% -m infermux serve --config config.toml %2 %3 %4 %5 %6 %7 %8 %9
exit /b %errorlevel%

:test
set PYTHONUTF8=1
%python% -m pytest --numprocesses 2 --dist loadscope %2 %3 %4 %5 %6 %7 %8 %9
exit /b %errorlevel%

:missing
echo Python 3.11 or later is needed.
exit /b 2

:usage
echo Run "run serve" or "run test".
exit /b 2
